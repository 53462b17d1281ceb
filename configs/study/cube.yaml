# BIMIM's models on a hyperspectral cube. Give --shards the cube, sharded with --chip 24.
rows:
  - {name: neighbours, options: --config pixel}
  - {name: BIMIM from scratch, options: --config bimim_pixel --init random}
  - {name: BIMIM pretrained on the cube, options: --config bimim_pixel, pretrain: --config cube}
