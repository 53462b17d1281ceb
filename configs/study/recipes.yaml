# The default recipe beside the reference one and the peers, at equal size and time. Give --shards, --data and
# --split. The peers are in the repository's benchmarks/, and ViTMAE needs transformers.
command: probe
options: --shots 30 --repeats 5
seconds: [20, 120]
rows:
  - {name: untrained}
  - {name: default, pretrain: ""}
  - {name: default at full length, pretrain: "", seconds: null}
  - name: as described
    pretrain: >-
      --model.embedding see --texture 0 --views.weight 0 --mask.ratio 0.9 --mask.vary false --mask.unit 16
      --optimizer.name adamw --optimizer.lr 2e-3 --batch-size 64
    seconds: 120
  - name: ViTMAE
    program: benchmarks.peers
    pretrain: --peer vitmae --normalised-targets --optimizer.lr 1e-3 --batch-size 64
  - name: SatMAE shape
    program: benchmarks.peers
    pretrain: --peer satmae --normalised-targets --optimizer.lr 2e-3 --batch-size 64
