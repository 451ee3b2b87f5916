# Smaller messages: what does it cost to send each update in fewer bits?
ablation:
  axes: {train.update_bits: [null, 8, 4, 2, 1]}
  seeds: [0, 1, 2]
