# WPANet with its authors' settings. Give it a second source with --extra.
task: pixel
network: wpanet
window: 10
batch_size: 128
epochs: 10
augment:
  drop_source: 0
spectra:
  components: 30
  whiten: true
crop:
  turns: false
optimizer:
  name: adam
  schedule: constant
  lr: 1.0e-5
  warmup: 0
  betas: [0.9, 0.999]
  clip: null
  weight_decay: 0
  decay_all: true
