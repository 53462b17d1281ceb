# The description's variant of SpectralFormer, which is not the paper's model.
task: pixel
network: spectralformer
window: 1
batch_size: 64
epochs: 1000
spectralformer:
  caf: gated
  wrap: false
  class_token: false
  post_norm: true
  mlp_width: 2048
augment:
  drop_source: 0
optimizer:
  lr: 5.0e-4
  warmup: 0
  betas: [0.9, 0.999]
  weight_decay: 5.0e-3
