"""How much each pair of blocks is worth computing exactly: fp32 [heads, rows, columns]."""

from torch import Tensor

from ..ops.gather import take
from ..ops.pooling import as_runs, group_means
from ..ops.problem import BlockShape, Orders
from ..ops.stages import Stages
from .runs import Runs

RANKINGS = ("error", "pooled")


def error_scores(stages: Stages, q: Tensor, order: Tensor, runs: Runs, block_shape: BlockShape) -> Tensor:
    """The squared error of skipping a block, up to a factor that all heads and rows share.

    A block of several runs is scored by their common centroid. At two runs that halves the work for 5% more error.
    """
    per_column = block_shape[1] // runs.tail.group
    centroids, risk = runs.centroids, runs.risk
    if per_column > 1:
        centroids, risk = group_means(centroids, per_column), as_runs(risk, per_column, 1).sum(2)
    return stages.squared_attention(q, order, centroids, block_shape[0]).mul_(risk[:, None])


def pooled_scores(q: Tensor, k: Tensor, orders: Orders, block_shape: BlockShape, scale: float) -> Tensor:
    """The logit of the blocks' means, which ranks the blocks of one row only."""
    rows, columns = (
        group_means(take(x, order), block).float() for x, order, block in zip((q, k), orders, block_shape, strict=True)
    )
    return rows @ columns.mT * scale
