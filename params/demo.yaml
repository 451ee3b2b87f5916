# Three synthetic imaging sites, generated on first use. No patient is in them.
# Every key and its default is in docs/params.md.
seed: 42
data:
  sites:
    university: {synthetic: {scanner: sharp, patients: 420, prevalence: 0.55}}
    regional: {synthetic: {scanner: soft, patients: 200, prevalence: 0.4}}
    rural: {synthetic: {scanner: noisy, patients: 60, prevalence: 0.3}}
  image: {size: 64}
  # Generated patients are free, so many are held out to keep the intervals narrow.
  split: {val: 0.2, test: 0.5}
model: {backbone: resnet18.a1_in1k, freeze: full}
train: {strategy: fedavg, rounds: 20, local_epochs: 3}
ablation:
  # Training the backbone is slow on a CPU, so this study is shorter here.
  per_study: {freezing: {train.rounds: 4, train.local_epochs: 2}}
