# ViT-small, for one GPU.
model:
  name: vit_small
image_size: 96
epochs: 50
batch_size: 256
optimizer:
  name: muon
  lr: 5.0e-4
