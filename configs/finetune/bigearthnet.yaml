# BigEarthNet's 19 classes, version 1 or 2, on a GPU. Papers add --fraction 0.1.
task: multilabel
image_size: 128
batch_size: 128
epochs: 50
drop_path: 0.1
crop:
  min_area: 0.85
augment:
  mixup: 0.8
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  gain_lr: 1.0e-2
  layer_decay: 0.75
  warmup: 0.1
