# The OCTA paper's 15 combinations of a strategy and a mechanism, by its privacy protocol.
train: {local_epochs: 10}
ablation:
  variants:
    none: {privacy: null}
    secure aggregation: {privacy.dp: null, privacy.secure_aggregation: {}}
    DP: {privacy.dp: {epsilon: 8, noise_multiplier: null}, privacy.secure_aggregation: null}
  axes: {train.strategy: [fedavg, fedprox, fedadagrad, fedyogi, fedmri]}
  reference: {variant: none}
  seeds: [0, 1, 2]
  log_models: none  # The winner would be a model without DP.
