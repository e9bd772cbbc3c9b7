"""Backend.squared_attention in Triton, so that no logit reaches the device's memory."""

import triton
import triton.language as tl

from .triton_kernel import LOG2_E, load_rows


@triton.jit
def _logits(  # type: ignore[no-untyped-def]
    q, Centroids, first, runs, TILE_RUNS: tl.constexpr, DIM: tl.constexpr, WIDE_DIM: tl.constexpr
):
    """In base 2, and -inf past the last centroid."""
    centroids = load_rows(Centroids, DIM, first, runs, TILE_RUNS, DIM, WIDE_DIM, True)
    logits = tl.dot(q, centroids.T, input_precision="ieee") * LOG2_E
    return tl.where(first + tl.arange(0, TILE_RUNS)[None, :] < runs, logits, -float("inf"))


@triton.jit
def squared_attention_kernel(  # type: ignore[no-untyped-def]
    Q, Centroids, Out, q_head, q_token, queries, runs,
    DIM: tl.constexpr, WIDE_DIM: tl.constexpr, TILE_Q: tl.constexpr, TILE_RUNS: tl.constexpr,
):  # fmt: skip
    """One program for each tile of queries and head. A first pass finds the softmax's totals, and a second sums."""
    tile, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    q = load_rows(Q + head * q_head, q_token, tile * TILE_Q, queries, TILE_Q, DIM, WIDE_DIM, True)
    q = q.to(Centroids.dtype.element_ty)
    Centroids += head * runs * DIM
    Out += (head * tl.num_programs(0) + tile) * runs

    peak, total = tl.full([TILE_Q], -float("inf"), tl.float32), tl.zeros([TILE_Q], tl.float32)
    for step in range(tl.cdiv(runs, TILE_RUNS)):
        logits = _logits(q, Centroids, tl.cast(step, tl.int32) * TILE_RUNS, runs, TILE_RUNS, DIM, WIDE_DIM)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
        peak = new_peak
    lse = tl.where(tile * TILE_Q + tl.arange(0, TILE_Q) < queries, peak + tl.log2(total), float("inf"))

    for step in range(tl.cdiv(runs, TILE_RUNS)):
        first = tl.cast(step, tl.int32) * TILE_RUNS
        logits = _logits(q, Centroids, first, runs, TILE_RUNS, DIM, WIDE_DIM)
        columns = first + tl.arange(0, TILE_RUNS)
        tl.store(Out + columns, tl.sum(tl.exp2(2 * (logits - lse[:, None])), 0), columns < runs)
