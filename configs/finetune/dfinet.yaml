# DFINet with its authors' settings. Give it a second source with --extra.
task: pixel
network: dfinet
window: 11
batch_size: 64
epochs: 100
augment:
  drop_source: 0
  noise: 0.05  # about their 0.01 of a band's range
spectra:
  scaling: minmax
optimizer:
  name: sgd
  schedule: constant
  lr: 1.0e-3
  warmup: 0
  betas: [0.9, 0.999]
  clip: null
  weight_decay: 5.0e-4
  decay_all: true
