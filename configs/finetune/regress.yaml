# A measurement for each pixel, such as biomass or canopy height.
task: regress
image_size: 64
batch_size: 16
epochs: 20
min_steps: 400
loss:
  pixels: 0.25
optimizer:
  lr: 5.0e-4
  head_lr: 1.0e-2
  gain_lr: 3.0e-2
  layer_decay: 0.85
