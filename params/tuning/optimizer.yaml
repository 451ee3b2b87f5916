# The local optimiser.
tuning:
  space:
    train.lr: {low: 0.00001, high: 0.03, log: true}
    train.weight_decay: {low: 0.00001, high: 1, log: true}
    train.local_epochs: {low: 1, high: 5, integer: true}
    train.optimizer: [adam, adamw]
