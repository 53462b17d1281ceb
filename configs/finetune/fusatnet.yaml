# FusAtNet with its authors' settings. Give it a second source with --extra.
task: pixel
network: fusatnet
window: 11
batch_size: 64
epochs: 1000
augment:
  drop_source: 0
crop:
  flips: false
  turns: false
optimizer:
  name: nadam
  schedule: constant
  lr: 2.0e-5
  warmup: 0
  betas: [0.9, 0.999]
  clip: null
  weight_decay: 0
  decay_all: true
