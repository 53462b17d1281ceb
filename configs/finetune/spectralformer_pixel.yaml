# SpectralFormer on single spectra, with its authors' settings for Indian Pines.
task: pixel
network: spectralformer
window: 1
batch_size: 64
epochs: 290
spectra:
  scaling: minmax
  fit_on: scene
crop:
  flips: false
  turns: false
augment:
  drop_source: 0
optimizer:
  name: adam
  schedule: steps
  lr: 5.0e-4
  warmup: 0
  cooldown: 0.045  # added: at the authors' final rate, OA varies by several points between steps
  betas: [0.9, 0.999]
  clip: null
  weight_decay: 0
  decay_all: true
