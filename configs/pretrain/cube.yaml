# A nano ViT on a hyperspectral cube, sharded with --chip 24, for the fine-tuning recipe `bimim_pixel`.
model:
  patch_size: 3
image_size: 15
steps: 1500
batch_size: 32
crop:  # windows at the cube's native resolution
  min_area: 1
  max_shrink: 1
texture: 0  # its cells are larger than these windows' tokens
views:
  side: 0.6
mask:
  unit: 3
optimizer:
  name: muon
  lr: 2.0e-3
