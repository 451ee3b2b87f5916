# octa.yaml for a CPU. What changes:
# - Training draws from 8 fixed, cached views of each image, and not from a new one at every step.
# For scenario C: SET='data.relabel="{CNV: null, CSC: null, RVO: null}"'
extends: octa.yaml
data:
  augment: {views: 8}
