"""Settles every "auto" for one sequence, before any tensor is touched."""

import math
from dataclasses import dataclass

from torch import Tensor

from .masks.frame import Budget, Frame, Grid, auto_frame, plan_budget
from .ops.backend import Backend
from .ops.problem import BlockShape
from .ops.registry import choose_backend
from .ops.sabi import MAX_COLUMNS, block_count
from .settings import Settings

MAX_TOKENS = 2**24  # token indices are sorted as fp32


@dataclass(frozen=True)
class Plan:
    backend: Backend
    grid: Grid
    block_shape: BlockShape
    budget: Budget
    order: str
    ranking: str
    tail_group: int


def backend_for(settings: Settings, q: Tensor) -> Backend | None:
    block_shape = None if settings.block_shape == "auto" else settings.block_shape
    return choose_backend(settings.backend, q.device, q.dtype, q.shape[-1], block_shape)


def make_plan(settings: Settings, backend: Backend, grid: Grid, conditioning: tuple[int, int]) -> Plan:
    """Raises ValueError if an explicit frame is over budget on this grid."""
    tokens = math.prod(grid)
    block_shape = backend.block_shape if settings.block_shape == "auto" else settings.block_shape
    if tokens > (limit := min(MAX_TOKENS, MAX_COLUMNS * block_shape[1])):
        raise ValueError(f"grid {grid} has {tokens} tokens; the limit at blocks of {block_shape[1]} keys is {limit}")
    rows, columns = (block_count(tokens, block) for block in block_shape)
    frame = auto_frame(grid, block_shape, conditioning) if settings.frame == "auto" else Frame(*settings.frame)
    best_order = "content" if tokens >= backend.min_content_tokens else "tiles"
    return Plan(
        backend=backend,
        grid=grid,
        block_shape=block_shape,
        budget=plan_budget(rows, columns, settings.sparsity, frame, elastic=settings.frame == "auto"),
        order=best_order if settings.order == "auto" else settings.order,
        ranking=settings.ranking,
        tail_group=min(backend.tail_group if settings.tail == "auto" else settings.tail, block_shape[1]),
    )
