# A Swin of width 32, for a laptop.
model:
  name: swin_nano
image_size: 64
steps: 1000
batch_size: 32
optimizer:
  name: muon
  lr: 1.0e-3
