# The group-wise embedding and the cross-layer fusion, each on and off, in shortened patch-wise runs.
options: --config spectralformer_patch --epochs 40
seeds: 1
rows:
  - {name: neither, options: --spectralformer.group 1 --spectralformer.caf none}
  - {name: GSE, options: --spectralformer.caf none}
  - {name: CAF, options: --spectralformer.group 1}
  - {name: GSE and CAF}
