# Each branch alone against the hybrid. The params need a model.second, as breast.yaml has.
ablation:
  axes: {model.use: [both, first, second]}
  seeds: [0, 1, 2]
