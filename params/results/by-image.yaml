# A study for breast.yaml: what the same model seems to score when the split leaks.
ablation:
  variants:
    by group: {}
    by image:
      # Each file counts as a patient, and only identical files stay together.
      data.duplicates: exact
      data.sites.breakhis.patient_pattern: (.+)
      data.sites.mias.patient_pattern: (.+)
  seeds: [0, 1, 2]
  log_models: none
