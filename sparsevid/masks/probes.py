"""The error of a sparse call, measured on a few of its queries."""

import torch
from torch import Tensor

from .sampling import spread_indices

TOKENS_PER_PROBE = 256
MAX_PROBES = 4096  # queries, over all heads


def probe_tokens(order: Tensor) -> Tensor:
    """[heads, probes], spread over each head's `order` so that every kind of query has its share."""
    count = max(1, min(order.shape[1] // TOKENS_PER_PROBE, MAX_PROBES // len(order)))
    return order.index_select(1, spread_indices(order.shape[1], count, order.device))


def relative_error(out: Tensor, exact: Tensor) -> Tensor:
    """In L2, as a scalar on the device."""
    exact = exact.float()
    return torch.linalg.vector_norm(out - exact) / torch.linalg.vector_norm(exact).clamp(min=1e-30)
