# AsyFFNet with its authors' settings. Give it a second source with --extra.
task: pixel
network: asyffnet
window: 11
batch_size: 100
epochs: 300
augment:
  drop_source: 0
crop:
  flips: false
  turns: false
optimizer:
  name: sgd
  schedule: constant
  lr: 5.0e-4
  warmup: 0
  betas: [0.9, 0.999]
  clip: null
  weight_decay: 5.0e-4
  decay_all: true
