# Each mechanism with ever more clients, under label skew. The OCTA paper's table 12.
data:
  partition: {kind: dirichlet}
ablation:
  variants:
    none: {privacy: null}
    secure aggregation: {privacy.dp: null, privacy.secure_aggregation: {}}
    DP: {privacy.dp: {epsilon: 1, noise_multiplier: null}, privacy.secure_aggregation: null}
  axes: {data.partition.clients: [2, 3, 5]}
  reference: {variant: none}
  seeds: [0, 1, 2]
  log_models: none  # The winner would be a model without DP.
