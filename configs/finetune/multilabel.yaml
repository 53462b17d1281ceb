# Several labels an image. Crops are large, since a small one would lose some of them.
task: multilabel
image_size: 96
batch_size: 16
epochs: 30
min_steps: 180
crop:
  min_area: 0.85
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  gain_lr: 3.0e-2
  layer_decay: 0.85
