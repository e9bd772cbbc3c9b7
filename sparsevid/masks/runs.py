"""What is known of each run of neighbouring keys: its centroid, and how badly that stands in for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.pooling import as_runs, group_means
from ..ops.tail import Tail, estimate_dtype
from .moments import Moments
from .sampling import spread_indices

SAMPLED_KEYS = 2048  # for the tail's covariances; all of 8192 keys lower the error by only 3%
MAX_REACH = 15.0  # in logits; it keeps the scores within fp32's range


class Runs(NamedTuple):
    tail: Tail
    centroids: Tensor  # fp32 [heads, runs, dim], centred and scaled: a query times one is a logit
    risk: Tensor  # [heads, runs]: the squared error of skipping a run, per unit of squared attention


def describe_runs(k: Tensor, v: Tensor, moments: Moments, group: int, scale: float, *, dropped: bool = False) -> Runs:
    """Tokens are [heads, tokens, dim], already ordered. Skipped runs are `dropped`, or in the tail."""
    mean_k, mean_v = (group_means(x, group, torch.float32) for x in (k, v))
    key_offsets = _offsets(k, mean_k, group)
    # How far each key's logit lies from its centroid's, as a mean square over the queries.
    moment = (moments.query_moment * scale**2).to(key_offsets.dtype)
    stray = (key_offsets.flatten(1, 2) @ moment).view_as(key_offsets).mul_(key_offsets).sum(-1, dtype=torch.float32)
    stray = stray.clamp(min=0)
    logit_spread = stray.mean(-1)
    # A lone outlier hardly moves its centroid, but the attention that it can draw grows exponentially.
    reach = stray.sqrt().clamp(max=MAX_REACH).exp().mean(-1)

    value_power = group_means(torch.linalg.vector_norm(v, dim=-1, keepdim=True, dtype=torch.float32).square(), group)
    value_spread = (value_power[..., 0] - mean_v.square().sum(-1)).clamp(min=0)
    # A run of equal values still does harm if its attention is misjudged.
    value_spread = value_spread + 0.01 * value_spread.mean(-1, keepdim=True)
    harm = value_power[..., 0] if dropped else value_spread * logit_spread / (1 + logit_spread)

    covariances = _pooled_covariances(key_offsets, v, mean_v, logit_spread * value_spread)
    tail = Tail(mean_k[None].to(k.dtype), mean_v[None].to(v.dtype), group, *(x[None] for x in covariances))
    centroids = (mean_k - mean_k.mean(1, keepdim=True)) * scale
    return Runs(tail, centroids, reach.square() * (harm / harm.mean().clamp(min=1e-30)))


def _offsets(x: Tensor, means: Tensor, group: int) -> Tensor:
    """[heads, runs, group, dim]: each token less its run's mean, and zeros to fill the last run."""
    dtype = estimate_dtype(x)
    offsets = as_runs(x.to(dtype), group, 1) - means[:, :, None].to(dtype)
    offsets.flatten(1, 2)[:, x.shape[1] :] = 0
    return offsets


def _pooled_covariances(key_offsets: Tensor, v: Tensor, mean_v: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Of keys with keys and of keys with values, within a run, from a sample of the runs."""
    runs, group = key_offsets.shape[1:3]
    picked = spread_indices(runs, SAMPLED_KEYS // group, v.device)
    tokens = (picked[:, None] * group + torch.arange(group, device=v.device)).flatten().clamp(max=v.shape[1] - 1)
    keys = key_offsets.index_select(1, picked).float()
    values = v.index_select(1, tokens).view_as(keys) - mean_v.index_select(1, picked)[:, :, None]
    # Runs of unusual spread are seldom skipped, and must not speak for those that are.
    spread = spread.index_select(1, picked) + 1e-30
    weights = 1 / (1 + spread / spread.log().mean(1, keepdim=True).exp())
    weighted = (keys * (weights / weights.sum(1, keepdim=True) / group)[..., None, None]).flatten(1, 2).mT
    return weighted @ keys.flatten(1, 2), weighted @ values.flatten(1, 2)
