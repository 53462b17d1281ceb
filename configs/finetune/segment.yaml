# A class for each pixel, from dense or sparse labels.
task: segment
image_size: 64
batch_size: 16
epochs: 20
min_steps: 400
balance: 0.5
head:
  neighbourhood: true
augment:
  drop_context: 0.5
loss:
  context: 0.02
  pixels: 0.25
optimizer:
  lr: 5.0e-4
  head_lr: 1.0e-2
  gain_lr: 3.0e-2
  layer_decay: 0.85
