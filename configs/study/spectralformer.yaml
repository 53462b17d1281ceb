# SpectralFormer beside its paper's figures for Indian Pines on the standard split.
rows:
  - {name: pixel-wise, options: --config spectralformer_pixel, reported: 78.55}
  - {name: patch-wise, options: --config spectralformer_patch, reported: 81.76}
