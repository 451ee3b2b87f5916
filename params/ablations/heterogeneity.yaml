# What label skew costs each strategy. The OCTA paper's table 8.
ablation:
  axes:
    train.strategy: [fedavg, fedprox, fedadagrad, fedyogi, fedmri]
    data.partition.kind: [stratified, dirichlet]
  reference: {data.partition.kind: stratified}
  seeds: [0, 1, 2]
