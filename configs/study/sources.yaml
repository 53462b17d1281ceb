# What each source and the wavelet design add, for a class at each pixel. Give --data and --extra.
options: --config wavelet --augment.drop-source 0
rows:
  - {name: optical, options: --bands optical --wavelet.wavelet null --wavelet.attention none}
  - {name: radar, options: --bands radar --wavelet.wavelet null --wavelet.attention none}
  - {name: stacked, options: --wavelet.wavelet null --wavelet.attention none}
  - {name: wavelet and attention}
