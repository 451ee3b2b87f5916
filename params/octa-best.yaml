# The OCTA paper's best run, with an AUC of 0.897 in its tables 10 and 11: DenseNet-121 with most
# layers frozen, in scenario B with skewed clients. With `full` it gives 0.889.
extends: octa-b.yaml
data:
  partition: {kind: dirichlet}
model: {backbone: densenet121.ra_in1k, freeze: most}
