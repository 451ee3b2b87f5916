# The oral study of docs/results.md. A client's own model needs test images of its own.
extends: ../oral-cpu.yaml
data:
  split: {val: 0.15, test: 0.15}
