# One of five clients has every training label wrong. Does a median hold where the mean gives way?
# A median needs each client's own update, so it cannot be combined with secure aggregation.
data:
  partition: {kind: stratified, clients: 5}
ablation:
  axes:
    data.partition.flipped: [0, 1]
    train.strategy: [fedavg, median]
  seeds: [0, 1, 2]
