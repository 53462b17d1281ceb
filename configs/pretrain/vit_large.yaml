# ViT-L, for eight GPUs.
model:
  name: vit_large
image_size: 96
epochs: 50
batch_size: 1024
optimizer:
  lr: 2.0e-4
