# A class for each pixel or point, from its time series.
task: pixel_series
time_series: true
init: random
window: 1
batch_size: 64
epochs: 10
min_steps: 400
augment:
  gain: 0.2
  noise: 0.05
  drop_dates: 0.8
loss:
  smoothing: 0.1
optimizer:
  lr: 1.0e-2
  betas: [0.9, 0.999]
