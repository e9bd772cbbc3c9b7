"""Permutations of the video tokens that put similar ones in the same block."""

import functools

import torch
from torch import Tensor

from ..ops.backend import Backend
from ..ops.halving import halving_order, widest_axis
from ..ops.problem import BlockShape
from .budget import Budget
from .features import content_features
from .frame import Grid

ORDERS = ("content", "tiles", "raster")
TILE_LEAF = 32


def order_tokens(
    backend: Backend, order: str, q: Tensor, k: Tensor, grid: Grid, block_shape: BlockShape, run: int, budget: Budget
) -> tuple[Tensor, Tensor]:
    """[heads, tokens] indices for the queries and for the keys, which are [heads, tokens, dim].

    Keys are ordered down to runs of `run`. The frame's blocks keep the tokens that they have in raster order.
    """
    (heads, tokens, _), (left, right, top, bottom) = q.shape, budget.frame

    features = content_features(q, k) if order == "content" else (None, None)

    def arrange(points: Tensor | None, block: int, leaf: int, first_block: int, end_block: int) -> Tensor:
        indices = torch.arange(tokens, device=q.device).repeat(heads, 1)
        start, stop = first_block * block, min(end_block * block, tokens)
        if points is not None and start < stop:
            indices[:, start:stop] = backend.content_order(points[:, start:stop], block, leaf) + start
        elif order == "tiles" and start < stop:
            indices[:, start:stop] = _tile_order(grid, start, stop, block, q.device)
        return indices

    return (
        arrange(features[0], block_shape[0], block_shape[0], top, budget.rows - bottom),
        arrange(features[1], block_shape[1], run, left, budget.columns - right),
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
    return (halving_order(coordinates, block, TILE_LEAF, widest_axis) + start).to(device)
