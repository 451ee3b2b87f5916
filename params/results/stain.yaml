# The stain study of docs/results.md: frozen ResNet-18 on BreakHis, with every patient tested once.
data:
  sites:
    breakhis: {path: data/breakhis}
  split: {folds: 5}
