# Our best recipe for a hyperspectral cube with few labels, and the default for one.
task: pixel
network: neighbours
window: 21
batch_size: 64
epochs: 20
min_steps: 1500
spectra:
  components: 28
  whiten: true
  noise_adjusted: true
  fit_on: windows
crop:  # the network is invariant to flips and rotations
  flips: false
  turns: false
loss:
  smoothing: 0.1
optimizer:
  lr: 1.0e-2
  betas: [0.9, 0.999]
