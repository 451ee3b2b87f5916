# How much of the backbone to train, and how fast. Slow on a CPU.
tuning:
  space:
    model.freeze: [partial, most]
    train.lr: {low: 0.0001, high: 0.01, log: true}
    train.backbone_lr: {low: 0.000001, high: 0.001, log: true}
