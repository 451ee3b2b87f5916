# A small hospital beside a large one.
extends: ultrasound.yaml
data:
  split: {train_images: {uclm: 100}}
