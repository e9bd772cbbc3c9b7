"""The content order, as in ops/halving.py: one launch for each level, and one program for each part and head."""

import triton
import triton.language as tl

from .. import halving, stages
from .loads import gather_rows, load_order
from .ranks import BINS, FIRST_ORIGIN, PASSES, count_bins, find_bin, sortable, up_to_border

FEATURES, TWO_MEANS_STEPS = tl.constexpr(halving.FEATURES), tl.constexpr(halving.TWO_MEANS_STEPS)
SHARPNESS, DAMPING = tl.constexpr(halving.SHARPNESS), tl.constexpr(halving.DAMPING)
NEWTON_STEPS = tl.constexpr(stages.NEWTON_STEPS)


@triton.jit
def inverse_root(Gram, Out):
    """One program for each matrix."""
    rows, columns = tl.arange(0, FEATURES)[:, None], tl.arange(0, FEATURES)[None, :]
    places, identity = (tl.program_id(0) * FEATURES + rows) * FEATURES + columns, (rows == columns).to(tl.float32)
    root, inverse = tl.load(Gram + places), identity
    for _ in range(NEWTON_STEPS):
        step = 1.5 * identity - 0.5 * tl.dot(inverse, root, input_precision="ieee")
        root, inverse = tl.dot(root, step, input_precision="ieee"), tl.dot(step, inverse, input_precision="ieee")
    tl.store(Out + places, inverse)


@triton.jit
def _positions(sample, axis, count):
    """Along the axis, scaled to a mean distance of SHARPNESS from the centre."""
    position = tl.sum(sample * axis[None, :], 1)
    return position * (SHARPNESS * count / tl.maximum(tl.sum(tl.abs(position)), 1e-30))


@triton.jit
def _sides(position, real):
    return tl.where(real, 2 * tl.sigmoid(2 * position) - 1, 0.0)  # tanh


@triton.jit
def _axis(Points, Order, count, SAMPLE: tl.constexpr):
    members = load_order(Order, 0, count, SAMPLE)
    sample, real = gather_rows(Points, FEATURES, members, 0, FEATURES, FEATURES).to(tl.float32), members >= 0
    sample = tl.where(real[:, None], sample - tl.sum(sample, 0)[None, :] / count, 0.0)
    distances = tl.sum(sample * sample, 1)
    farthest = tl.arange(0, SAMPLE) == tl.argmax(tl.where(distances > 0, distances, 0.0), 0)  # NaN has no rank
    axis = tl.sum(tl.where(farthest[:, None], sample, 0.0), 0)
    axis = tl.sum(_positions(sample, axis, count)[:, None] * sample, 0)
    border = 0.0
    for _ in range(TWO_MEANS_STEPS):
        position = _positions(sample, axis, count)
        side = _sides(position - border, real)
        border += tl.sum(side) / ((1 + DAMPING) * count - tl.sum(side * side))
        axis = tl.sum(_sides(position - border, real)[:, None] * sample, 0)
    return axis


@triton.jit(do_not_specialize=["tokens"])
def cut_parts(Points, Parts, Order, Members, Keys, tokens, SAMPLE: tl.constexpr, STEP: tl.constexpr):
    """Rewrites each part of `Order`. `Members` and `Keys` are scratch of the same shape."""
    Parts, head = Parts + 4 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, size, cut = head * tokens + tl.load(Parts), tl.load(Parts + 1), tl.load(Parts + 2)
    Points, Order, Members, Keys = Points + head * tokens * FEATURES, Order + start, Members + start, Keys + start

    axis = _axis(Points, Order, tl.load(Parts + 3), SAMPLE)
    for first in range(0, size, SAMPLE):
        places, members = first + tl.arange(0, SAMPLE), load_order(Order, first, size, SAMPLE)
        points = gather_rows(Points, FEATURES, members, 0, FEATURES, FEATURES).to(tl.float32)
        tl.store(Keys + places, sortable(tl.sum(points * axis[None, :], 1)), places < size)
        tl.store(Members + places, members, places < size)
    tl.debug_barrier()  # other threads of this program read what was stored

    origin, border, rank = tl.full([], FIRST_ORIGIN, tl.int32), 0, cut - 1
    for passes_done in range(PASSES):
        counts = tl.zeros([BINS], tl.int32)
        for first in range(0, size, STEP):
            slots = first + tl.arange(0, STEP)
            counts += count_bins(tl.load(Keys + slots, slots < size, other=0), slots < size, origin, passes_done)
        found, rank = find_bin(counts, rank)
        border = origin + found
        origin = border << 8

    ties_left, low_before = rank + 1, 0
    for first in range(0, size, STEP):
        slots = first + tl.arange(0, STEP)
        low, ties_left = up_to_border(tl.load(Keys + slots, slots < size, other=0), slots < size, border, ties_left)
        low_so_far = low_before + tl.cumsum(low.to(tl.int32), 0)
        targets = tl.where(low, low_so_far - 1, cut + slots - low_so_far)
        tl.store(Order + targets, tl.load(Members + slots, slots < size), slots < size)
        low_before += tl.sum(low.to(tl.int32))
