# CAMFT, with the options that its description recommends.
task: pixel
network: camft
window: 31
batch_size: 32
epochs: 100
spectra:
  components: 30
  whiten: true
optimizer:
  lr: 5.0e-4
  warmup: 0.05
  betas: [0.9, 0.999]
  weight_decay: 1.0e-2
