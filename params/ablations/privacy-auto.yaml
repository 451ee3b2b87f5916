# What DP costs when auto chooses the model for each budget.
model: null
train: {strategy: auto}
ablation:
  variants:
    no DP: {privacy.dp: null}
    epsilon 4: {privacy.dp.epsilon: 4}
    epsilon 1: {privacy.dp.epsilon: 1}
  log_models: none
