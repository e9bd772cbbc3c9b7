"""torch's own SDPA. Users replace the public name, before or after importing us, with kernels that are not exact."""

import torch

torch_sdpa = torch._C._nn.scaled_dot_product_attention
