# The demo's three synthetic sites, with a model that `auto` chooses. No patient is in them.
data:
  sites:
    university: {synthetic: {scanner: sharp, patients: 420, prevalence: 0.55}}
    regional: {synthetic: {scanner: soft, patients: 200, prevalence: 0.4}}
    rural: {synthetic: {scanner: noisy, patients: 60, prevalence: 0.3}}
  image: {size: 112}
  # Generated patients are free, so many are held out to keep the intervals narrow.
  split: {test: 0.5}
train: {strategy: auto}
