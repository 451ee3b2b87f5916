# Four small clinics.
extends: skin.yaml
data:
  split: {train_images: 80}
