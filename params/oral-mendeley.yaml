# The oral paper's sites, as far as they are public. It has not been run: we have no copy of the
# Mendeley set. Move 20 of its original photos of each class to data/oral-calibration first, in
# folders named as theirs are.
extends: oral-v4.yaml
data:
  sites:
    photos: {path: data/oral-kaggle}  # In place of the private site.
    mendeley: {path: data/oral-mendeley}
    calibration: {path: data/oral-calibration, role: calibration}
    lips-tongue: {path: data/oral-lips-tongue, role: test}
  relabel: {benign_lesions: non-cancer, malignant_lesions: cancer}
  partition: null
evaluate:
  calibration: {warm_up: always}
