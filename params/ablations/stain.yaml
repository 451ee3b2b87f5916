# For H&E slides: does varying the stains help, beyond the flips and turns that come with it?
ablation:
  axes: {data.augment.recipe: [dihedral, stain]}
  seeds: [0, 1, 2]
