# The whole question in one study: each site alone, one model for all, a model for each, and pooled.
# Alone and pooled are solved heads, which are the strongest baselines on frozen features.
data:
  augment: {recipe: none}
ablation:
  variants:
    alone: {train.strategy: standalone, train.standalone.solve: true}
    fedavg: {train.strategy: fedavg}
    fine-tuned: {train.strategy: fedavg, train.fine_tune.epochs: 5}
    ditto: {train.strategy: ditto}
    auto: {train.strategy: auto, data.augment: null}
    pooled: {train.strategy: centralized, train.head_start: closed_form, train.rounds: 0}
  log_models: none
