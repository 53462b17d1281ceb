# Swin-S, for one GPU.
model:
  name: swin_small
image_size: 96
epochs: 50
batch_size: 256
optimizer:
  name: muon
  lr: 4.0e-4
