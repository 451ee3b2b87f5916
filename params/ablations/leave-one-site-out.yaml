# How well does the model serve a site that did not train? Each difference compares that with
# the federation of all, on the site's own test images.
ablation:
  axes: {data.hold_out: each}
  seeds: [0, 1, 2]
