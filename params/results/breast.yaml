# The breast study of docs/results.md. Two of its sites are small, so every image is tested once.
extends: ../breast-cpu.yaml
data:
  split: {folds: 5}
