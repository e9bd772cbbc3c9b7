# A first look at a real model: sparsevid ablate --model ... --output DIR
prompts:
  - A dog runs along a beach at sunset, and the camera follows it.
  - Close-up of a woman talking and laughing in a busy street market.
sparsity: [0.5, 0.7, 0.8, 0.9]
