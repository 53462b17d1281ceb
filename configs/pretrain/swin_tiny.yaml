# Swin-T, for one GPU.
model:
  name: swin_tiny
image_size: 96
epochs: 50
batch_size: 256
optimizer:
  name: muon
  lr: 5.0e-4
