# WPANet on Berlin (244 + 4 bands, 8 classes) with its predefined split. Not run by this project, which lacks the scene.
extra_bands: sar1,sar2,sar3,sar4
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
