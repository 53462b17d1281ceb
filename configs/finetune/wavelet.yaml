# The wavelet network for a class at each pixel. Give it radar with --extra.
task: segment
image_size: 128
network: wavelet
batch_size: 8
epochs: 60
min_steps: 400
loss:
  focal_gamma: 2
  dice: 0.5
optimizer:
  lr: 1.0e-3
  warmup: 0.08
  betas: [0.9, 0.999]
  weight_decay: 1.0e-4
