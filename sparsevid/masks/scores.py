"""How much each pair of blocks is worth computing exactly: fp32 [heads, rows, columns], from ordered tokens."""

from torch import Tensor

from ..ops.backend import Backend
from ..ops.pooling import as_runs, group_means
from ..ops.problem import BlockShape
from .runs import Runs

RANKINGS = ("error", "pooled")


def error_scores(backend: Backend, q: Tensor, runs: Runs, block_shape: BlockShape) -> Tensor:
    """The squared error of skipping a block, up to a factor that all heads and rows share."""
    scores = backend.squared_attention(q, runs.centroids, block_shape[0]).mul_(runs.risk[:, None])
    per_column = block_shape[1] // runs.tail.group
    return scores if per_column == 1 else as_runs(scores, per_column, 2).sum(3)


def pooled_scores(q: Tensor, k: Tensor, block_shape: BlockShape, scale: float) -> Tensor:
    """The logit of the blocks' means, which ranks the blocks of one row only."""
    return group_means(q, block_shape[0]).float() @ group_means(k, block_shape[1]).float().mT * scale
