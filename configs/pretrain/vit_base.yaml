# ViT-B. A batch of 256 is sized for one large GPU; raise it with more ranks.
model:
  name: vit_base
image_size: 96
epochs: 50
batch_size: 256
optimizer:
  lr: 2.0e-4
