# The ultrasound study of docs/results.md. BUS-UCLM has few patients, so every image is tested once.
extends: ../ultrasound.yaml
ablation:
  per_study:
    hospitals: {data.split.folds: 5}
    privacy-auto: {data.split.folds: 5}
