# One model for all, and four ways to a model for each site, against the best of each site alone.
data:
  augment: {recipe: none}
ablation:
  variants:
    alone: {train.strategy: standalone, train.standalone.solve: true, model.freeze: full}
    fedavg: {train.strategy: fedavg}
    fine-tuned: {train.strategy: fedavg, train.fine_tune.epochs: 5}
    fedper: {train.strategy: fedper}
    ditto: {train.strategy: ditto}
    borrow: {train.strategy: borrow, model.freeze: full}
  seeds: [0, 1, 2]
