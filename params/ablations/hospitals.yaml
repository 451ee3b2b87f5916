# The whole question in one study: each site alone, one model for all, a model for each, and pooled.
# Alone and pooled are solved heads, which are the strongest baselines on frozen features.
# Solved heads choose their own penalty. To be as fair to the three that train in rounds, give them
# what `make tune STUDY=fedavg` finds on your data. These settings suit ultrasound and skin.
data:
  augment: {recipe: none}
ablation:
  variants:
    alone: {train.strategy: standalone, train.standalone.solve: true}
    fedavg:
      train: {strategy: fedavg, optimizer: sgd, lr: 0.001, class_weights: balanced}
    fine-tuned:
      train: {strategy: fedavg, optimizer: sgd, lr: 0.001, class_weights: balanced}
      train.fine_tune.epochs: 5
    ditto:
      train: {strategy: ditto, optimizer: sgd, lr: 0.001, class_weights: balanced}
    auto: {train.strategy: auto, data.augment: null}
    pooled: {train.strategy: centralized, train.head_start: closed_form, train.rounds: 0}
  log_models: none
