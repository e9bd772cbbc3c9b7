# The default method beside the plain one, on the demo model.
prompts:
  - a red circle moving left
  - a yellow triangle moving up
sparsity: [0.5, 0.8, 0.9]
sweep:
  - {}
  - {order: raster, ranking: pooled, tail: off}
