"""A few features per token that keep the distances which matter to attention."""

import torch
from torch import Tensor

from ..ops.halving import FEATURES
from .sampling import random_signs, second_moment, typical_sample

NEWTON_STEPS = 18  # with 8 the weak directions fade, and the error rises by a tenth


def content_features(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 [heads, tokens, FEATURES] for the queries and for the keys: each on its main directions.

    Two queries are as far apart as their logits are. For two keys, their plain distance counts as much again, since
    keys that lie close also have similar values.
    """
    queries, keys = typical_sample(q), typical_sample(k)
    keys = keys - keys.mean(1, keepdim=True)
    balance = _channel_balance(queries, keys)
    queries, keys = queries / balance, keys * balance
    identity = torch.eye(q.shape[-1], dtype=torch.float32, device=q.device)
    query_metric = _unit_trace(second_moment(keys))
    key_metric = _unit_trace(second_moment(queries)) + identity / len(identity)
    samples = torch.cat([queries - queries.mean(1, keepdim=True), keys])
    for_queries, for_keys = _main_directions(samples, torch.cat([query_metric, key_metric])).chunk(2)
    return _project(q, for_queries / balance.mT), _project(k, for_keys * balance.mT)


def _channel_balance(queries: Tensor, keys: Tensor) -> Tensor:
    """[heads, 1, dim]. Keys times this and queries over it give the same logits, with no outlier channel in either."""
    query_power, key_power = (x.square().mean(1, keepdim=True).clamp(min=1e-12) for x in (queries, keys))
    return (query_power / key_power).sqrt().sqrt()


def _main_directions(sample: Tensor, metric: Tensor) -> Tensor:
    """[heads, dim, FEATURES], by two rounds of subspace iteration."""
    covariance, dim = _unit_trace(second_moment(sample)), sample.shape[2]
    basis = random_signs((dim, FEATURES), sample.device)
    for _ in range(2):
        basis = covariance @ (metric @ basis)
        basis = basis @ _inverse_root(basis.mT @ metric @ basis)
    return metric @ basis


def _project(x: Tensor, directions: Tensor) -> Tensor:
    # Small enough that fp16 tokens cannot overflow.
    directions = directions / directions.abs().sum(1, keepdim=True).amax(2, keepdim=True).clamp(min=1e-30)
    return (x @ directions.to(x.dtype)).float()


def _unit_trace(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None].clamp(min=1e-30)


def _inverse_root(gram: Tensor) -> Tensor:
    """gram^(-1/2), up to a factor, by Newton and Schulz's iteration.

    It needs only matrix products, where a factorisation would wait for the device or be missing on it.
    """
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    root, inverse = _unit_trace(gram) + 1e-6 * identity, identity.expand_as(gram)
    for _ in range(NEWTON_STEPS):
        step = torch.baddbmm(identity, inverse, root, beta=1.5, alpha=-0.5)
        root, inverse = root.bmm(step), step.bmm(inverse)
    return inverse
