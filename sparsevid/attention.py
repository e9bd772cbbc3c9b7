"""The method's five stages: split, order, select, attend, merge."""

import math
from typing import Any

import torch
from torch import Tensor

from .masks.frame import Grid
from .masks.order import order_tokens, put_back, take
from .masks.scores import score_blocks
from .masks.select import fill_budget
from .ops.checks import are_counts, check_qkv, is_count
from .ops.problem import KeysValues, Problem, Tail
from .ops.registry import REFERENCE
from .plan import Plan, backend_for, make_plan
from .settings import Settings


def attend_sample(plan: Plan, q: Tensor, k: Tensor, v: Tensor, start: int, scale: float, out: Tensor) -> Tensor:
    """Fill `out` for one sample, [heads, tokens, dim], whose video begins at `start`. Returns its `sabi`."""
    stop = start + math.prod(plan.grid)
    with torch.autocast(q.device.type, enabled=False):
        # Split. Text queries attend exactly to everything.
        text = None
        if stop - start < q.shape[1]:
            text_q, text_k, text_v = (torch.cat([x[:, :start], x[:, stop:]], 1)[None] for x in (q, k, v))
            text_out = plan.backend.dense(text_q, k[None], v[None], scale)[0]
            out[:, :start], out[:, stop:] = text_out[:, :start], text_out[:, start:]
            text = KeysValues(text_k, text_v)
        q, k, v = (x[:, start:stop] for x in (q, k, v))
        # Order.
        q_order, k_order = order_tokens(plan.order, q, k, plan.grid, plan.block_shape, plan.budget)
        q, k, v = take(q, q_order), take(k, k_order), take(v, k_order)
        # Select.
        sabi = fill_budget(score_blocks(plan.ranking, q, k, v, plan.block_shape, scale)[None], plan.budget)
        # Attend to the kept blocks, the text and the tail, which the back end joins by log-sum-exp.
        tail = Tail.pool(k[None], v[None], plan.tail_group) if plan.tail_group else None
        video_out, _ = plan.backend.attend(
            Problem(q[None], k[None], v[None], sabi, plan.block_shape, scale, text, tail)
        )
        # Merge.
        put_back(video_out[0], q_order, out[:, start:stop])
    return sabi


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Grid,
    sparsity: float,
    frame: tuple[int, int, int, int] | str = "auto",
    video_start: int = 0,
    conditioning: tuple[int, int] = (0, 0),
    scale: float | None = None,
    **settings: Any,
) -> Tensor:
    """Sparse self-attention over [batch, heads, tokens, dim], with no padding and no backward pass.

    The video is the row-major `grid` of (frames, height, width) tokens from `video_start` on; any other
    tokens are text. `conditioning` counts the leading and trailing latent frames that are given images.
    `settings` are block_shape, order, ranking, tail and backend.
    """
    check_qkv(q, k, v)
    if not are_counts(grid, 3, least=1):
        raise ValueError(f"grid must be (frames, height, width) in tokens, not {grid!r}")
    if not is_count(video_start) or q.shape[2] != k.shape[2] or video_start + math.prod(grid) > q.shape[2]:
        raise ValueError(
            f"grid {grid} from token {video_start} does not fit {q.shape[2]} queries and {k.shape[2]} keys"
        )
    if not are_counts(conditioning, 2):
        raise ValueError(f"conditioning must be two counts of latent frames, not {conditioning!r}")
    if schedule := settings.keys() & {"dense_above", "dense_layers", "min_tokens"}:
        raise ValueError(f"{min(schedule)} applies to BlitzProcessor only: sparse_attention is always sparse")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise ValueError("sparse_attention has no backward pass: call it under torch.no_grad()")
    chosen = Settings().updated({"sparsity": sparsity, "frame": frame, **settings})
    plan = make_plan(chosen, backend_for(chosen, q) or REFERENCE, (grid[0], grid[1], grid[2]), conditioning)
    out, scale = torch.empty_like(q), q.shape[3] ** -0.5 if scale is None else scale
    for sample in range(len(q)):
        attend_sample(plan, q[sample], k[sample], v[sample], video_start, scale, out[sample])
    return out
