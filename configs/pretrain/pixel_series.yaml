# The encoder of a pixel's time series, for the fine-tuning recipe of the same name.
time_series: true
steps: 1000
batch_size: 16
series:
  encoder: pixel
mask:
  ratio: 0.8
optimizer:
  lr: 5.0e-3
  betas: [0.9, 0.999]
