"""How each head's queries and keys are spread, from a sample of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.gather import take
from .sampling import spread_indices

SAMPLE = 1024
OUTLIER_LENGTH = 3.0  # times the mean


class Moments(NamedTuple):
    """fp32 [heads, dim, dim]."""

    query_moment: Tensor  # around zero
    query_covariance: Tensor
    key_covariance: Tensor


def sample_moments(q: Tensor, k: Tensor) -> Moments:
    """Tokens are [heads, tokens, dim]."""
    picked = spread_indices(q.shape[1], SAMPLE, q.device)
    sample = torch.cat([take(x, picked.expand(len(x), -1)) for x in (q, k)]).float().nan_to_num_(0, 0, 0)
    # Outliers are drawn in, so that no one token decides a covariance.
    channel_size = sample.abs().mean(1, keepdim=True).clamp(min=1e-30)
    length = torch.linalg.vector_norm(sample / channel_size, dim=-1, keepdim=True)
    sample *= (OUTLIER_LENGTH * length.mean(1, keepdim=True) / length.clamp(min=1e-30)).clamp(max=1)
    mean = sample.mean(1, keepdim=True)
    sample -= mean
    (of_queries, of_keys), mean_query = (sample.mT @ sample / len(picked)).chunk(2), mean[: len(q)]
    return Moments(of_queries + mean_query.mT * mean_query, of_queries, of_keys)
