# The OCTA paper's ablations, on BUSI's three classes for want of OCTA scans.
extends: ../octa-cpu.yaml
data:
  sites:
    busi: {path: data/busi}
  # A tenth would be 78 images, and too few to tell any two cells apart.
  split: {test: 0.25}
ablation:
  per_study:
    strategy-by-epochs: {data.partition.kind: dirichlet}
    privacy-mechanisms: {data.partition.kind: dirichlet}
    architecture:
      data.partition.kind: dirichlet
      data.augment: {recipe: flip}
      ablation.axes: {model.backbone: [resnet50.a1_in1k, densenet121.ra_in1k, resnet18.a1_in1k]}
    # An unfrozen ResNet-50 at 224 px would take hours for each run on a CPU.
    freezing:
      data.partition.kind: dirichlet
      data.image: {size: 96, fit: resize}
      model.backbone: resnet18.a1_in1k
      train: {rounds: 6, local_epochs: 1}
