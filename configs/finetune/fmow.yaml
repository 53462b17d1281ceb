# fMoW-Sentinel in its reference configuration, on a GPU. It is evaluated on val.csv.
task: classify
image_size: 96
batch_size: 128
epochs: 50
min_steps: 180
drop_path: 0.1
crop:
  min_area: 0.2
augment:
  mixup: 0.8
  cutmix: 1.0
loss:
  smoothing: 0.1
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  gain_lr: 1.0e-2
  layer_decay: 0.75
  warmup: 0.1
