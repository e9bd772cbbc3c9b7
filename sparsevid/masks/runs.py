"""What is known of each run of neighbouring keys: its centroid, and how badly that stands in for it."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..ops.gather import take
from ..ops.pooling import group_means
from ..ops.stages import RunStatistics, Stages
from ..ops.tail import Tail
from .moments import Moments
from .sampling import spread_indices

SAMPLED_KEYS = 2048  # for the tail's covariances; all of 8192 keys lower the error by only 3%
MAX_REACH = 15.0  # in logits; it keeps the scores within fp32's range


class Runs(NamedTuple):
    tail: Tail
    centroids: Tensor  # fp32 [heads, runs, dim], centred and scaled: a query times one is a logit
    risk: Tensor  # [heads, runs]: the squared error of skipping a run, per unit of squared attention


def describe_runs(
    stages: Stages,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    moments: Moments,
    group: int,
    scale: float,
    *,
    dropped: bool = False,
) -> Runs:
    """Of runs of `group` tokens in `order`. Skipped runs are `dropped`, or in the tail."""
    statistics = stages.run_statistics(k, v, order, group, moments.query_moment * scale**2)
    mean_k, mean_v, value_power, strays = statistics
    stray, reach = (group_means(x[..., None], group)[..., 0] for x in (strays, _reaches(strays)))
    value_spread = (value_power - torch.linalg.vector_norm(mean_v, dim=-1).square()).clamp(min=0)
    # A run of equal values still does harm if its attention is misjudged.
    value_spread = value_spread.add(value_spread.mean(-1, keepdim=True), alpha=0.01)
    harm = value_power if dropped else value_spread * stray / (1 + stray)

    covariances = _pooled_covariances(k, v, order, group, statistics, stray * value_spread)
    tail = Tail(mean_k[None].to(k.dtype), mean_v[None].to(v.dtype), group, *(x[None] for x in covariances))
    centroids = (mean_k - mean_k.mean(1, keepdim=True)).mul_(scale)
    return Runs(tail, centroids, reach.square() * (harm / harm.mean().clamp(min=1e-30)))


def _reaches(strays: Tensor) -> Tensor:
    """How many times its centroid's attention each key may draw.

    A lone outlier hardly moves its centroid, so the queries that lean towards it give no sign of that. Beyond twice the
    head's usual distance, a key is therefore judged by such a query, and not by the average one.
    """
    distance = strays.sqrt()
    excess = distance.sub(distance.mean(1, keepdim=True), alpha=2).clamp_(min=0)
    return distance.add_(excess, alpha=3).clamp_(max=MAX_REACH).exp_()


def _pooled_covariances(
    k: Tensor, v: Tensor, order: Tensor, group: int, statistics: RunStatistics, spread: Tensor
) -> tuple[Tensor, Tensor]:
    """Of keys with keys and of keys with values, within a run, from a sample of the whole runs."""
    group = min(group, order.shape[1])
    whole = order.shape[1] // group
    picked = spread_indices(whole, SAMPLED_KEYS // group, v.device)
    runs = rearrange(order[:, : whole * group], "head (run key) -> head run key", key=group)
    tokens = runs.index_select(1, picked).flatten(1)

    def offsets_from(means: Tensor, x: Tensor) -> Tensor:
        members = rearrange(take(x, tokens), "head (run key) dim -> head run key dim", key=group)
        return members - means.index_select(1, picked)[:, :, None]

    keys, values = offsets_from(statistics.mean_k, k), offsets_from(statistics.mean_v, v)
    # Runs of unusual spread are seldom skipped, and must not speak for those that are.
    spread = spread.index_select(1, picked) + 1e-30
    typical = spread.log().mean(1, keepdim=True).exp()
    weights = typical / (typical + spread)
    weighted = (keys * (weights / (weights.sum(1, keepdim=True) * group))[..., None, None]).flatten(1, 2).mT
    return weighted @ keys.flatten(1, 2), weighted @ values.flatten(1, 2)
