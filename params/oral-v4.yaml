# The oral paper's best model. It and MobileNetV2 ran for 20 rounds; for that one, add
# SET=model.backbone=mobilenetv2_100.ra_in1k. oral.yaml has the 25 rounds of MobileNetV3.
extends: oral.yaml
train:
  rounds: 20
  stages:
    - {from_round: 6, freeze: none, backbone_lr: 0.0001, lr: 0.0003}
    - {from_round: 16, local_epochs: 2, backbone_lr: 0.00002, lr: 0.00004}
