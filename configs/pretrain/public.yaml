# Continues from ImageNet's ViT-tiny, distilled from DINOv2: an hour and a half on one core. --init takes another ViT or Swin.
init: timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k
image_size: 64
steps: 1400
batch_size: 128
mask:
  ratio: 0.3
optimizer:
  name: muon
  lr: 3.0e-3
