# A BIMIM encoder on the window around a pixel. Pretrain it with the recipe `cube`.
task: pixel
window: 15
batch_size: 32
epochs: 20
min_steps: 800
loss:
  smoothing: 0.1
optimizer:
  lr: 1.0e-3
