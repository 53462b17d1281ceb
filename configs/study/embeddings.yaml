# The described ablation of embeddings, from scratch. Give --data, and --split or --shots.
options: --init random --image-size 64 --optimizer.lr 1e-3 --augment.drop-tokens 0
grid:
  model.embedding: [stacked, grouped, unshared, see, see-gain]
