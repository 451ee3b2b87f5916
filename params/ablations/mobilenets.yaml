# The oral paper's three models, with their ROC curves.
ablation:
  axes:
    model.backbone:
      - mobilenetv2_100.ra_in1k
      - mobilenetv3_large_100.ra_in1k
      - mobilenetv4_conv_small.e2400_r224_in1k
  seeds: [0, 1, 2]
