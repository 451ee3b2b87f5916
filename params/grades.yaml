# Four grades at three synthetic sites, from the scans and three clinical variables.
# No patient is in them. docs/outcomes.md explains each key.
data:
  sites:
    university: {synthetic: {scanner: sharp, patients: 300, prevalence: 0.55, clinical: true}}
    regional: {synthetic: {scanner: soft, patients: 160, prevalence: 0.4, clinical: true}}
    rural: {synthetic: {scanner: noisy, patients: 70, prevalence: 0.3, clinical: true}}
  target: {kind: ordinal, columns: grade, cuts: {referable: 2}}
  covariates: [age, sex, smoker]
  case: patient
  image: {size: 112}
  # Generated patients are free, so many are held out to keep the intervals narrow.
  split: {val: 0.1, test: 0.5}
evaluate:
  subgroups: [age, sex]
  bands: {age: [50, 65]}
