# Every model for two sources on one split by area, at widths and lengths for a CPU. Give --data and --extra.
options: --label-step 4
rows:
  - {name: wavelet, options: --config wavelet --wavelet.width 16 --image-size 64 --steps 300 --optimizer.lr 3e-3}
  - {name: BIMIM, options: --config segment --init random --steps 300}
  - {name: WPANet, options: --config wpanet --wpanet.width 32 --batch-size 32 --steps 300 --optimizer.lr 1e-4}
  - {name: FusAtNet, options: --config fusatnet --fusatnet.width 8 --batch-size 32 --steps 300 --optimizer.lr 5e-4}
  - {name: Fusion-HCT, options: --config fusion_hct --steps 300}
  - {name: AsyFFNet, options: --config asyffnet --asyffnet.width 32 --batch-size 64 --steps 300 --optimizer.lr 1e-2}
  - {name: DFINet, options: --config dfinet --dfinet.width 32 --steps 300 --optimizer.lr 1e-2}
