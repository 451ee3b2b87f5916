# The privacy-utility curve: each site's noise is the least that keeps the whole run within epsilon.
ablation:
  variants:
    no DP: {privacy.dp: null}
    epsilon 8: {privacy.dp: {epsilon: 8, noise_multiplier: null}}
    epsilon 4: {privacy.dp: {epsilon: 4, noise_multiplier: null}}
    epsilon 2: {privacy.dp: {epsilon: 2, noise_multiplier: null}}
    epsilon 1: {privacy.dp: {epsilon: 1, noise_multiplier: null}}
  seeds: [0, 1, 2]
  log_models: none  # The winner would be the model without DP.
