# The pixels that changed between --data and --after.
task: change
image_size: 64
batch_size: 8
epochs: 8
min_steps: 2000
head:
  levels: 2
  gated: true
augment:
  gain: 0.1
loss:
  class_weights: 0.25
optimizer:
  lr: 2.0e-4
  head_lr: 4.0e-3
  gain_lr: 1.0e-2
