# oral.yaml for a CPU. What changes:
# - ResNet-18 stands in for MobileNetV4, with its own pixel statistics.
# - Only its last stage is unfrozen.
# - There are 9 rounds in place of 25: 5 for the head, then 2 and 2.
extends: oral.yaml
model: {backbone: resnet18.a1_in1k, normalize: backbone}
train:
  rounds: 9
  stages:
    - {from_round: 6, freeze: most, backbone_lr: 0.0001, lr: 0.0003}
    - {from_round: 8, local_epochs: 2, backbone_lr: 0.00002, lr: 0.00004}
