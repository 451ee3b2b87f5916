# How much of the backbone should train? The OCTA paper's table 11.
ablation:
  axes: {model.freeze: [none, early, partial, most, full]}
  reference: {model.freeze: full}
  seeds: [0, 1, 2]
