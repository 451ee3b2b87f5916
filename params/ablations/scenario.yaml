# The OCTA paper's tables 5 and 6, for OCTA-500's classes: PARAMS=params/octa.yaml.
ablation:
  variants:
    A: {data.relabel: {}}
    B: {data.relabel: {CNV: AMD, CSC: null, RVO: null}}
    C: {data.relabel: {CNV: null, CSC: null, RVO: null}}
  axes:
    train.strategy: [fedavg, fedprox, fedadagrad, fedyogi, fedmri, standalone, centralized]
  reference: {train.strategy: fedavg}
  seeds: [0, 1, 2]
