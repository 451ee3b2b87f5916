# The oral paper's three models, with their ROC curves. All get the preset's rounds; in the paper,
# V3 had the 25 of oral.yaml, and the others the 20 of oral-v4.yaml.
ablation:
  axes:
    model.backbone:
      - mobilenetv2_100.ra_in1k
      - mobilenetv3_large_100.ra_in1k
      - mobilenetv4_conv_small.e2400_r224_in1k
  seeds: [0, 1, 2]
