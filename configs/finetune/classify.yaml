# One label an image. Sized for about a hundred labels; larger sets get the same number of epochs.
task: classify
image_size: 96
batch_size: 16
epochs: 30
min_steps: 180
crop:
  min_area: 0.6
augment:
  drop_tokens: 0.25
loss:
  smoothing: 0.1
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  gain_lr: 3.0e-2
  layer_decay: 0.85
