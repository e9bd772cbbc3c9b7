"""How much each pair of blocks is worth computing exactly. Tokens are [heads, tokens, dim], already ordered."""

import torch
from torch import Tensor

from ..ops.problem import BlockShape, group_means
from ..ops.sabi import block_count
from .order import KEY_LEAF

RANKINGS = ("error", "pooled")
QUERY_GROUP = 16
MAX_LOGITS = 2**25  # per chunk of rows


def score_blocks(ranking: str, q: Tensor, k: Tensor, v: Tensor, block_shape: BlockShape, scale: float) -> Tensor:
    """fp32 [heads, rows, columns]."""
    if ranking == "pooled":
        return group_means(q, block_shape[0]).float() @ group_means(k, block_shape[1]).float().mT * scale
    return _error_scores(q, k, v, block_shape, scale)


def _error_scores(q: Tensor, k: Tensor, v: Tensor, block_shape: BlockShape, scale: float) -> Tensor:
    """A centroid's error grows with the attention it gets, and with the spread of its keys and of its values."""
    (block_q, block_kv), key_group = block_shape, min(KEY_LEAF, block_shape[1])
    probes, centroids = group_means(q, QUERY_GROUP).float() * scale, group_means(k, key_group).float()
    spread = _spread(k, key_group) * _spread(v, key_group)
    # Without a floor, blocks of equal keys or values would all score zero, whatever attention they get.
    weights = (spread + 0.01 * spread.mean(-1, keepdim=True) + 1e-20)[:, None]
    per_row, per_column = block_q // QUERY_GROUP, block_kv // key_group
    rows_per_chunk = max(1, MAX_LOGITS // (len(q) * per_row * centroids.shape[1]))
    chunks = [
        _sum_runs((part @ centroids.mT).softmax(-1), per_row, dim=1)
        for part in probes.split(rows_per_chunk * per_row, 1)
    ]
    return _sum_runs(torch.cat(chunks, 1) * weights, per_column, dim=2)


def _spread(x: Tensor, group: int) -> Tensor:
    """[heads, groups]: the root mean square distance of a group's tokens from their mean."""
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
    means = group_means(x, group, torch.float32)
    return (group_means(squares, group)[..., 0] - means.square().sum(-1)).clamp(min=0).sqrt()


def _sum_runs(x: Tensor, run: int, dim: int) -> Tensor:
    if missing := block_count(x.shape[dim], run) * run - x.shape[dim]:
        x = torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing))
    return x.unflatten(dim, (-1, run)).sum(dim + 1)
