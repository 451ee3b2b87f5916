# The OCTA paper's table 7: its noise multipliers, and the epsilon that each gives over the whole
# run. That is far above the paper's figures.
train: {batch_size: 32}
ablation:
  variants:
    no DP: {privacy.dp: null}
    noise 0.5: {privacy.dp: {noise_multiplier: 0.5, epsilon: null}}
    noise 0.8: {privacy.dp: {noise_multiplier: 0.8, epsilon: null}}
    noise 1.0: {privacy.dp: {noise_multiplier: 1.0, epsilon: null}}
    noise 1.5: {privacy.dp: {noise_multiplier: 1.5, epsilon: null}}
    noise 2.0: {privacy.dp: {noise_multiplier: 2.0, epsilon: null}}
  seeds: [0, 1, 2]
  log_models: none  # The winner would be the model without DP.
