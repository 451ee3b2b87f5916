# breast.yaml for a CPU and for data that needs no agreement. What changes:
# - MIAS stands in for the two mammography sites, INbreast and CBIS-DDSM.
# - DINOv2-small stands in for ViT-S/16. It needs the transformers extra.
# - Both branches are frozen, so only the head trains, on standardised features.
extends: breast.yaml
data:
  sites:
    breakhis: {path: data/breakhis}
    mias: {path: data/mias, relabel: {normal: benign}}
    busi: {path: data/busi, relabel: {normal: benign}}
model:
  second: {backbone: facebook/dinov2-small}
  freeze: full
