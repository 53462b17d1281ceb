# Swin-B, for one large GPU.
model:
  name: swin_base
image_size: 96
epochs: 50
batch_size: 256
optimizer:
  lr: 2.0e-4
