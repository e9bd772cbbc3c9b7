"""A few features per token that keep the distances which matter to attention."""

import torch
from torch import Tensor

from ..ops.halving import FEATURES
from .moments import Moments
from .sampling import random_signs

NEWTON_STEPS = 18  # with 8 the weak directions fade, and the error rises by a tenth


def content_features(q: Tensor, k: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
    """fp32 [heads, tokens, FEATURES] for the queries and for the keys: each on its main directions.

    Two queries are as far apart as their logits are. For two keys, their plain distance counts as much again, since
    keys that lie close also have similar values.
    """
    balance = _channel_balance(moments)
    both_sides = balance * balance.mT
    of_queries, of_keys = (
        _unit_trace(x) for x in (moments.query_covariance / both_sides, moments.key_covariance * both_sides)
    )
    plain_distance = torch.eye(q.shape[-1], dtype=torch.float32, device=q.device) / q.shape[-1]
    key_metric = _unit_trace(moments.query_moment / both_sides) + plain_distance
    directions = _main_directions(torch.cat([of_queries, of_keys]), torch.cat([of_keys, key_metric]))
    for_queries, for_keys = directions.chunk(2)
    return _project(q, for_queries / balance), _project(k, for_keys * balance)


def _channel_balance(moments: Moments) -> Tensor:
    """[heads, dim, 1]. Keys times this and queries over it give the same logits, with no outlier channel in either."""
    query_power, key_power = (
        x.diagonal(dim1=1, dim2=2).clamp(min=1e-12) for x in (moments.query_moment, moments.key_covariance)
    )
    return (query_power / key_power).sqrt().sqrt()[..., None]


def _main_directions(covariance: Tensor, metric: Tensor) -> Tensor:
    """[heads, dim, FEATURES], by two rounds of subspace iteration."""
    basis = random_signs((covariance.shape[1], FEATURES), covariance.device)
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
