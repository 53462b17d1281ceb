# The wavelet network for one label a patch. Give it radar with --extra.
task: classify
image_size: 128
crop:
  min_area: 0.8
network: wavelet
batch_size: 16
epochs: 60
min_steps: 400
loss:
  focal_gamma: 2
optimizer:
  lr: 1.0e-3
  warmup: 0.08
  betas: [0.9, 0.999]
  weight_decay: 1.0e-4
