# More work between messages: faster learning, or drift?
ablation:
  axes: {train.local_epochs: [2, 5, 10]}
  seeds: [0, 1, 2]
