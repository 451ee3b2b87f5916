# What each mechanism costs in accuracy, bytes and time. The OCTA paper's table 13, and both at once.
ablation:
  variants:
    none: {privacy: null}
    secure aggregation: {privacy.dp: null, privacy.secure_aggregation: {}}
    DP: {privacy.dp: {epsilon: 1, noise_multiplier: null}, privacy.secure_aggregation: null}
    both: {privacy.dp: {epsilon: 1, noise_multiplier: null}, privacy.secure_aggregation: {}}
  seeds: [0, 1, 2]
  log_models: none  # The winner would be a model without DP.
