# ViT-tiny, for one GPU.
model:
  name: vit_tiny
image_size: 96
epochs: 50
batch_size: 256
optimizer:
  name: muon
  lr: 1.0e-3
