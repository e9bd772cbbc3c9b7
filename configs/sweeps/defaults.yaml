# The sweep behind the default method, frame and warm-up. About 20 minutes on two cores.
prompts:
  - a red circle moving left
  - a yellow triangle moving up
  - a blue square moving right
  - a green circle moving down
  - a white square moving up
  - a purple triangle moving left
  - a green square moving left
  - a blue triangle moving down
sparsity: 0.8
sweep:
  - sparsity: [0.5, 0.8, 0.9]
  - {sparsity: [0.5, 0.8], order: raster, ranking: pooled, tail: off}
  - order: tiles
  - frame: none
  - dense_above: [1, 0.9]
  - dense_layers: 0
