# SpectralFormer on 7 x 7 windows, with its authors' settings for Indian Pines.
task: pixel
network: spectralformer
window: 7
batch_size: 64
epochs: 300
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
  weight_decay: 5.0e-3
  decay_all: true
