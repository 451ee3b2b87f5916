# Each site is left out in turn, and scores the model that auto makes for a new site.
model: null
train: {strategy: auto, auto: {goal: new_site}}
ablation:
  axes: {data.hold_out: each}
  log_models: none
