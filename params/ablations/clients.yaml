# The same images, dealt with label skew to ever more clients.
data:
  partition: {kind: dirichlet}
ablation:
  axes: {data.partition.clients: [2, 3, 5, 10]}
  seeds: [0, 1, 2]
