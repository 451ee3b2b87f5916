# The OCTA paper's scenario B: CNV counts as AMD, and CSC and RVO are left out.
extends: octa.yaml
data:
  relabel: {CNV: AMD, CSC: null, RVO: null}
