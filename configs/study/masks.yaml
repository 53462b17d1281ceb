# The described ablation of masks: the reference configuration, one change at a time. Give --shards, --data and --split.
command: probe
options: --shots 10 --repeats 10
pretrain: >-
  --model.embedding see --texture 0 --views.weight 0 --mask.ratio 0.9 --mask.vary false --mask.unit 16
  --optimizer.name adamw --optimizer.lr 2e-3 --batch-size 32 --steps 150
rows:
  - {name: untrained, pretrain: null, options: --model.embedding see}
  - {name: as described}
  - {name: "", grid: {mask.kind: [bands, aligned, groups, alternating]}}
  - {name: "", grid: {mask.ratio: [0.5, 0.75]}}
  - {name: "", grid: {mask.unit: [8, 32]}}
