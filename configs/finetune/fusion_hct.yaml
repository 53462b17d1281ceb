# Fusion-HCT with its authors' settings. Give it a second source with --extra.
task: pixel
network: fusion_hct
window: 11
batch_size: 64
epochs: 100
augment:
  drop_source: 0
spectra:
  components: 30
  whiten: true
crop:
  flips: false
  turns: false
optimizer:
  name: adam
  schedule: constant
  lr: 1.0e-3
  warmup: 0
  betas: [0.9, 0.999]
  clip: null
  weight_decay: 0
  decay_all: true
