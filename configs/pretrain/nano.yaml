# A ViT of width 96 and depth 4, for a laptop. It names no model, so that --init may bring another.
image_size: 64
steps: 2000
batch_size: 128
views:
  side: 0.375
optimizer:
  name: muon
  lr: 4.0e-3
