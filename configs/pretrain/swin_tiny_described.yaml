# The reference configuration for fMoW-Sentinel. It gives no batch size, betas or crop: the crop's area is SatMAE's.
model:
  name: swin_tiny
  embedding: see
bands: s2-10
image_size: 96
epochs: 50
batch_size: 256
mask:
  ratio: 0.9
  vary: false
  unit: 16
texture: 0
views:
  weight: 0
public:
  distil: 0
  lr: null
crop:
  min_area: 0.2
  max_shrink: null
  turns: false
optimizer:
  lr: 1.0e-4
  final_lr: 1.0e-5
  warmup: 0.1  # 5 of the 50 epochs
  weight_decay: 0.05
  clip: 5.0
