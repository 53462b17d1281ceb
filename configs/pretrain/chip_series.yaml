# An encoder of single dates, trained to reconstruct a chip's other dates, for the fine-tuning recipe of the same name.
time_series: true
image_size: 32
steps: 1000
batch_size: 16
series:
  encoder: image
  max_dates: 6
  band_ratio: 0.1
mask:
  ratio: 0.8
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  layer_decay: 0.85
