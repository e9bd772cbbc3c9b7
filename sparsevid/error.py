"""The error of a sparse call, measured on a few of its queries."""

import torch
from torch import Tensor

from .masks.order import take
from .masks.sampling import spread_indices
from .ops.backend import Backend

TOKENS_PER_PROBE = 256
MAX_PROBES = 4096  # queries, over all heads


def sampled_error(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, out: Tensor, order: Tensor, scale: float
) -> Tensor:
    """Relative L2 of `out` against exact attention, as a scalar on the device. Tensors are [heads, tokens, dim].

    The queries are spread over `order`, so that every kind of query has its share. `out` is left as it is.
    """
    count = max(1, min(order.shape[1] // TOKENS_PER_PROBE, MAX_PROBES // len(q)))
    tokens = order.index_select(1, spread_indices(order.shape[1], count, q.device))
    exact = backend.dense(take(q, tokens)[None], k[None], v[None], scale)[0].float()
    return torch.linalg.vector_norm(take(out, tokens) - exact) / torch.linalg.vector_norm(exact).clamp(min=1e-30)
