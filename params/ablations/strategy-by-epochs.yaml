# Each strategy against FedAvg at the same local epochs. The OCTA paper's table 9.
ablation:
  axes:
    train.local_epochs: [2, 5, 10]
    train.strategy: [fedavg, fedprox, fedadagrad, fedyogi, fedmri]
  reference: {train.strategy: fedavg}
  seeds: [0, 1, 2]
