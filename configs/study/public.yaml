# Pretrained timm weights before and after continuing on multispectral chips. Give --shards, --data and --split.
command: probe
options: --shots 10 --repeats 20
rows:
  - {name: imported, init: timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k, options: --image-size 64}
  - {name: continued, pretrain: --config public}
