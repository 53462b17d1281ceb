# CAMFT beside its description's figures for Indian Pines.
options: --config camft
seeds: 5
rows:
  - {name: 3 % of each class, options: --fraction 0.03, reported: 93.61}
  - {name: 1 % of each class, options: --fraction 0.01, reported: 80.07}
