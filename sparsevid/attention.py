"""The method's five stages: split, order, select, attend, merge."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .masks.frame import Frame
from .masks.layout import Grid, Layout, Video
from .masks.moments import sample_moments
from .masks.order import order_tokens
from .masks.plan import Plan
from .masks.probes import probe_tokens, relative_error
from .masks.runs import Runs, describe_runs
from .masks.scores import error_scores, pooled_scores
from .masks.select import best_in_each_row, best_overall
from .masks.split import Split
from .masks.tolerance import budget_for
from .masks.trial import Keys
from .ops.autocast import without_autocast
from .ops.backend import Backend
from .ops.checks import are_counts, check_qkv, is_count
from .ops.gather import take
from .ops.problem import KeysValues, Orders, Problem
from .ops.sabi import block_count
from .ops.sdpa import torch_sdpa
from .plan import backend_for, make_plan
from .settings import SCHEDULE_NAMES, Settings


class Report(NamedTuple):
    """What one sparse call did."""

    density: float
    error: Tensor  # a scalar, still on the device
    mask: Tensor  # bool [rows, columns] of the first head; an even choice of its rows if there were several chunks
    frame: Frame  # of that mask


def attend_sample(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor, lse: Tensor | None = None
) -> Report | None:
    """Fill `out` for one sample, [heads, tokens, dim]. The queries may lack exact tokens that the keys start with.

    `lse`, if given, gets the log-sum-exp of the video's queries.
    Returns None, and leaves `out` to a dense kernel, if the plan's tolerance needs nearly every block.
    """
    with without_autocast(q.device):
        # Split.
        by_key, by_query = Split(plan.layout, k.shape[1]), Split(plan.layout, q.shape[1], k.shape[1] - q.shape[1])
        video_q, video_k, video_v, video_out = by_query.video(q), by_key.video(k), by_key.video(v), by_query.video(out)
        has_text = video_k.shape[1] < k.shape[1]
        text = KeysValues(by_key.exact(k)[None], by_key.exact(v)[None]) if has_text else None
        # Order.
        moments, stages = sample_moments(video_q, video_k), plan.backend.stages
        q_order, k_order = order_tokens(plan, video_q, video_k, moments)
        runs = describe_runs(stages, video_k, video_v, k_order, moments, plan.run, scale, dropped=not plan.has_tail)
        keys = Keys(video_k, video_v, k_order, text, runs.tail if plan.has_tail else None, plan.block_shape, scale)
        # Select, attend and merge.
        if (done := _attend_rows(plan, video_q, q_order, keys, runs, video_out, lse)) is None:
            return None
        (density, mask, frame), probes = done, probe_tokens(q_order)
        text_out, at_probes = _attend_exactly(plan.backend, (by_query.exact(q), take(video_q, probes)), k, v, scale)
        by_query.put_video(video_out, out)
        by_query.put_exact(text_out, out)
        return Report(density, relative_error(take(video_out, probes), at_probes), mask, frame)


def _attend_exactly(backend: Backend, groups: tuple[Tensor, ...], k: Tensor, v: Tensor, scale: float) -> list[Tensor]:
    """Each group of queries, in one pass over the keys."""
    out = backend.dense(torch.cat(groups, 1)[None], k[None], v[None], scale)[0]
    return out.split([group.shape[1] for group in groups], 1)


def _attend_rows(
    plan: Plan, q: Tensor, q_order: Tensor, keys: Keys, runs: Runs, out: Tensor, lse: Tensor | None
) -> tuple[float, Tensor, Frame] | None:
    """In chunks of every nth row. Each is a fair sample of the rows, so each can share out its own budget."""
    budget, backend, block_q = plan.budget, plan.backend, plan.block_shape[0]
    chunks = min(block_count(len(q) * budget.rows * budget.columns, backend.max_scores), budget.rows)
    kept_rows = 0.0
    for chunk in range(chunks):
        orders = Orders(_rows_of(q_order, block_q, chunk, chunks), keys.order)
        # Select.
        if plan.ranking == "pooled":
            scores = pooled_scores(q, keys.k, orders, plan.block_shape, keys.scale)
            kept, spent = best_in_each_row(scores, budget.chunk(chunk, chunks))
        else:
            scores = error_scores(backend.stages, q, orders.q, runs, plan.block_shape)
            if plan.tolerance is not None and chunk == 0:
                if (needed := budget_for(plan.tolerance, q, orders.q, keys, scores, budget.chunk(0, chunks))) is None:
                    return None
                budget = budget.with_free(needed.free)
            kept, spent = best_overall(backend.stages, scores, budget.chunk(chunk, chunks))
        del scores
        kept_rows += spent.density * spent.rows
        if chunk == 0:
            mask, frame = kept[0], spent.frame
        # Attend to the kept blocks, the text and the tail, which the back end merges by log-sum-exp.
        tensors = q[None], keys.k[None], keys.v[None], backend.stages.sabi(kept[None])
        problem = Problem(*tensors, plan.block_shape, keys.scale, keys.text, keys.tail)
        rows_lse = backend.attend_ordered(problem, orders, out)
        if lse is not None:
            lse.scatter_(1, orders.q.long(), torch.cat(rows_lse))
        del problem, rows_lse
    return kept_rows / budget.rows, mask, frame


def _rows_of(order: Tensor, block: int, first: int, step: int) -> Tensor:
    """The part of [heads, tokens] that lies in every `step`th row of `block` tokens, from row `first` on."""
    if step == 1:
        return order
    whole = order.shape[1] // block
    rows = order[:, : whole * block].unflatten(1, (whole, block))[:, first::step].flatten(1)
    return torch.cat([rows, order[:, whole * block :]], 1) if whole % step == first else rows


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Grid,
    sparsity: float | None = None,
    tolerance: float | None = None,
    frame: tuple[int, int, int, int] | str = "auto",
    video_start: int = 0,
    conditioning: tuple[int, int] = (0, 0),
    scale: float | None = None,
    **settings: Any,
) -> Tensor:
    """Sparse self-attention over a video and its text, with no padding and no backward pass.

    It runs dense where there is no kernel, and where the tolerance needs nearly every block.

    Args:
        q, k, v: [batch, heads, tokens, dim].
        grid: (frames, height, width) of the video's tokens, which lie in row-major order.
        sparsity: The share of video-by-video blocks that is not computed exactly; 0.5 by default.
        tolerance: Instead of a sparsity, the relative error to aim for.
        frame: The (L, R, T, B) blocks that are always exact.
        video_start: The video's first token. All tokens before and after the video are text.
        conditioning: The counts of leading and trailing latent frames that are given images.
        scale: Of the logits; dim ** -0.5 by default.
        settings: block_shape, order, ranking, tail, precision and backend, as in `Settings`.

    Returns:
        [batch, heads, tokens, dim], in the dtype of `q`.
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
    if schedule := settings.keys() & SCHEDULE_NAMES:
        raise ValueError(f"{min(schedule)} needs BlitzProcessor or SparseAttention: sparse_attention has no schedule")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise ValueError("sparse_attention has no backward pass: call it under torch.no_grad()")
    chosen = Settings().updated({"sparsity": sparsity, "tolerance": tolerance, "frame": frame, **settings})
    backend, scale = backend_for(chosen, q), q.shape[3] ** -0.5 if scale is None else scale
    plan = backend and make_plan(chosen, backend, Layout(video_start, Video(*grid, (conditioning[0], conditioning[1]))))
    out = torch.empty_like(q)
    for i in range(len(q)):
        if not (plan and attend_sample(plan, q[i], k[i], v[i], scale, out[i])):
            with without_autocast(q.device):
                out[i] = torch_sdpa(q[i, None], k[i, None], v[i, None], scale=scale)[0]
    return out
