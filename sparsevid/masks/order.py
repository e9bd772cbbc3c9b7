"""Permutations of the video tokens that put similar ones in the same block."""

import functools

import torch
from torch import Tensor

from ..ops.problem import BlockShape
from .features import content_features
from .frame import Budget, Grid
from .halving import halving_order, two_means_direction, widest_axis

ORDERS = ("content", "tiles", "raster")
KEY_LEAF = 32  # the tail and the block scores pool runs of this many keys
QUERY_LEAF = 64  # finer cuts cost time and gain nothing


def order_tokens(
    order: str, q: Tensor, k: Tensor, grid: Grid, block_shape: BlockShape, budget: Budget
) -> tuple[Tensor, Tensor]:
    """[heads, tokens] indices for the queries and for the keys, which are [heads, tokens, dim].

    The frame's blocks keep the tokens that they have in raster order.
    """
    (heads, tokens, _), (left, right, top, bottom) = q.shape, budget.frame

    def arrange(x: Tensor, against: Tensor | None, block: int, leaf: int, first_block: int, end_block: int) -> Tensor:
        indices = torch.arange(tokens, device=x.device).repeat(heads, 1)
        start, stop = first_block * block, min(end_block * block, tokens)
        if order == "content" and start < stop:
            features = content_features(x[:, start:stop], against)
            indices[:, start:stop] = halving_order(features, block, leaf, two_means_direction) + start
        elif order == "tiles" and start < stop:
            indices[:, start:stop] = _tile_order(grid, start, stop, block, x.device)
        return indices

    # Measuring keys by their logits too scored worse: it mixes keys whose values differ.
    return (
        arrange(q, k, block_shape[0], QUERY_LEAF, top, budget.rows - bottom),
        arrange(k, None, block_shape[1], KEY_LEAF, left, budget.columns - right),
    )


def take(x: Tensor, indices: Tensor) -> Tensor:
    """Each head's tokens in that head's order."""
    (heads, tokens, dim), head = x.shape, torch.arange(len(x), device=x.device)[:, None]
    # Whole rows copy faster than indexed elements. Flattening in memory order spares a copy where it can.
    if x.stride(0) < x.stride(1):
        rows, chosen = x.transpose(0, 1).flatten(0, 1), indices * heads + head
    else:
        rows, chosen = x.flatten(0, 1), indices + head * tokens
    return rows.index_select(0, chosen.flatten()).view(heads, -1, dim)


def put_back(x: Tensor, indices: Tensor, target: Tensor) -> None:
    """The inverse of `take`, written into `target`."""
    target[torch.arange(len(x), device=x.device)[:, None], indices] = x


@functools.lru_cache(maxsize=8)
def _tile_order(grid: Grid, start: int, stop: int, block: int, device: torch.device) -> Tensor:
    """Halving the tokens' coordinates gives near-cubic tiles on any grid."""
    axes = (torch.arange(size, dtype=torch.float32, device="cpu") for size in grid)
    coordinates = torch.cartesian_prod(*axes)[None, start:stop]
    return (halving_order(coordinates, block, KEY_LEAF, widest_axis) + start).to(device)
