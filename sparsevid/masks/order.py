"""Permutations of the video tokens that put similar ones in the same block."""

import functools

import torch
from torch import Tensor

from ..ops.halving import halving_order, widest_axis
from .features import content_features
from .frame import Grid
from .moments import Moments
from .plan import Plan

ORDERS = ("content", "tiles", "raster")


def order_tokens(plan: Plan, q: Tensor, k: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
    """[heads, tokens] indices for the queries and for the keys, which are [heads, tokens, dim].

    The frame's blocks keep the tokens that they have in raster order.
    """
    (heads, tokens, _), (block_q, block_kv), frame = q.shape, plan.block_shape, plan.budget.frame

    def arrange(points: Tensor | None, block: int, leaf: int, first_block: int, end_block: int) -> Tensor:
        indices = torch.arange(tokens, device=q.device).repeat(heads, 1)
        start, stop = first_block * block, min(end_block * block, tokens)
        if points is not None and start < stop:
            indices[:, start:stop] = plan.backend.content_order(points[:, start:stop], block, leaf) + start
        elif plan.order == "tiles" and start < stop:
            indices[:, start:stop] = _tile_order(plan.grid, start, stop, block, leaf, q.device)
        return indices

    of_queries, of_keys = content_features(q, k, moments) if plan.order == "content" else (None, None)
    return (
        arrange(of_queries, block_q, block_q, frame.top, plan.budget.rows - frame.bottom),
        arrange(of_keys, block_kv, plan.run, frame.left, plan.budget.columns - frame.right),
    )


def take(x: Tensor, indices: Tensor) -> Tensor:
    """Each head's tokens in that head's order."""
    heads, tokens, dim = x.shape
    if x.stride(2) != 1 or x.stride(0) % dim or x.stride(1) % dim:
        x = x.clone(memory_format=torch.contiguous_format)
    # Whole rows copy faster than indexed elements. Seen as the rows of its storage, a slice needs no copy first.
    per_head, per_token = x.stride(0) // dim, x.stride(1) // dim
    rows = x.as_strided(((heads - 1) * per_head + (tokens - 1) * per_token + 1, dim), (dim, 1))
    chosen = indices * per_token + torch.arange(heads, device=x.device)[:, None] * per_head
    return rows.index_select(0, chosen.flatten()).view(heads, -1, dim)


def put_back(x: Tensor, indices: Tensor, target: Tensor) -> None:
    """The inverse of `take`, written into `target`."""
    target[torch.arange(len(x), device=x.device)[:, None], indices] = x


@functools.lru_cache(maxsize=8)
def _tile_order(grid: Grid, start: int, stop: int, block: int, leaf: int, device: torch.device) -> Tensor:
    """Halving the tokens' coordinates gives near-cubic tiles on any grid."""
    axes = (torch.arange(size, dtype=torch.float32, device="cpu") for size in grid)
    coordinates = torch.cartesian_prod(*axes)[None, start:stop]
    return (halving_order(coordinates, block, leaf, widest_axis) + start).to(device)
