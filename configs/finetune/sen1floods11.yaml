# Water in Sen1Floods11's optical chips, on a GPU. Add --bands VV,VH for its radar.
task: segment
image_size: 128
batch_size: 32
epochs: 300  # a window is a sixteenth of a chip
min_steps: 400
balance: 0.5
loss:
  dice: 0.5
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  gain_lr: 1.0e-2
  layer_decay: 0.75
  warmup: 0.1
