# The closed-form head against FedAvg, from no label skew to a strong one.
data:
  partition: {kind: dirichlet, clients: 5}
model: {freeze: full}
ablation:
  axes:
    data.partition.alpha: [100, 0.5, 0.1]
    train.strategy: [fedavg, closed_form]
  reference: {train.strategy: fedavg}
  seeds: [0, 1, 2]
