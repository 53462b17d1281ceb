# One label for the time series of a chip. The encoder runs on every date.
task: chip_series
time_series: true
image_size: 64
batch_size: 8
epochs: 15
min_steps: 180
crop:
  min_area: 0.6
augment:
  drop_dates: 0.5
loss:
  smoothing: 0.1
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  gain_lr: 3.0e-2
  layer_decay: 0.85
