# The OCTA paper's table 10, against its base model. It downloads about 1.2 GB of weights.
ablation:
  axes:
    model.backbone:
      - resnet50.a1_in1k
      - resnet101.a1_in1k
      - densenet121.ra_in1k
      - densenet161.tv_in1k
      - densenet201.tv_in1k
      - tf_efficientnetv2_s.in1k
      - convnext_tiny.fb_in1k
      - mobilenetv2_100.ra_in1k
      - mobilenetv3_small_100.lamb_in1k
      - mobilenetv3_large_100.ra_in1k
      - swin_tiny_patch4_window7_224.ms_in1k
      - vit_base_patch32_224.augreg_in21k_ft_in1k
  seeds: [0, 1, 2]
