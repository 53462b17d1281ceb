# CAMFT's switches at 3 % of each class, in shortened runs of the small model.
options: --config camft --fraction 0.03 --epochs 25 --camft.width 64 --optimizer.lr 1e-3
seeds: 1
rows:
  - {name: full model, reported: 93.61}
  - {name: DBCA with convolution only, options: --camft.pool 1, reported: 86.95}
  - {name: DBCA with pooling only, options: --camft.convolution 0, reported: 92.04}
  - {name: the small branch's head only, options: --camft.read small, reported: lower}
  - {name: the large branch's head only, options: --camft.read large, reported: lower}
  - {name: no cross-branch tokens, options: --camft.dbca own, reported: 92.4}
  - {name: no class token, options: --camft.class-token false, reported: 86.2}
  - {name: the small branch alone, options: --camft.branches small --camft.class-token false, reported: 71 to 83}
  - {name: the large branch alone, options: --camft.branches large --camft.class-token false, reported: 71 to 83}
  - {name: no re-attention, options: --camft.re-attention none}
  - {name: no extra skip, options: --camft.extra-skip false}
