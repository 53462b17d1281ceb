# SegMunich in its reference configuration, on a GPU: standard UperNet, 90-degree rotations and flips. All 13 classes count.
task: segment
image_size: 128
batch_size: 64
epochs: 50
drop_path: 0.1
head:
  pixel_width: 0
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  gain_lr: 1.0e-2
  layer_decay: 0.75
  warmup: 0.1
