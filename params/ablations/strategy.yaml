# Each strategy that suits any freezing level, and both baselines, against FedAvg.
ablation:
  axes:
    train.strategy:
      [fedavg, fedprox, fedadagrad, fedyogi, fedadam, fedmri, scaffold, standalone, centralized]
  seeds: [0, 1, 2]
