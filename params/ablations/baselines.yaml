# Does each site gain? FedAvg and pooled training, against each site alone.
ablation:
  axes: {train.strategy: [standalone, fedavg, centralized]}
  seeds: [0, 1, 2]
