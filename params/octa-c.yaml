# The OCTA paper's scenario C: CNV, CSC and RVO are left out.
extends: octa.yaml
data:
  relabel: {CNV: null, CSC: null, RVO: null}
