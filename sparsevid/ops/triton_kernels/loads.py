"""Tiles of tokens from memory. Each is zero past DIM features, and in the rows that are not real."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)


@triton.jit
def load_rows(base, first, count, ROWS: tl.constexpr, DIM: tl.constexpr, WIDE_DIM: tl.constexpr):
    """[ROWS, WIDE_DIM] of a contiguous matrix of `count` rows."""
    rows, features = tl.arange(0, ROWS), tl.arange(0, WIDE_DIM)
    pointers = base + first * DIM + features[None, :] + rows[:, None] * DIM
    return tl.load(pointers, (first + rows[:, None] < count) & (features[None, :] < DIM), other=0.0)


@triton.jit
def load_order(Order, first, count, ROWS: tl.constexpr):
    """The tokens from place `first` on, and -1 from place `count` on."""
    places = first + tl.arange(0, ROWS)
    return tl.load(Order + places, places < count, other=-1).to(tl.int32)


@triton.jit
def gather_rows(base, stride, tokens, first_feature, FEATURES: tl.constexpr, DIM: tl.constexpr):
    """[tokens, FEATURES], for tokens as `load_order` gives them."""
    features = first_feature + tl.arange(0, FEATURES)
    pointers = base + tokens.to(tl.int64)[:, None] * stride + features[None, :]
    return tl.load(pointers, (tokens[:, None] >= 0) & (features[None, :] < DIM), other=0.0)


@triton.jit
def load_channels(base, head, DIM: tl.constexpr, WIDE_DIM: tl.constexpr):
    """[1, WIDE_DIM] of a contiguous [heads, DIM]. Past DIM it is 1, which is safe to divide by."""
    features = tl.arange(0, WIDE_DIM)
    return tl.load(base + head * DIM + features, features < DIM, other=1.0)[None, :]


@triton.jit
def centred(x, mean, DIM: tl.constexpr, WIDE_DIM: tl.constexpr):
    return tl.where(tl.arange(0, WIDE_DIM)[None, :] < DIM, x.to(tl.float32) - mean, 0.0)


@triton.jit
def to_int8(x):
    """The rounded rows, and each one's step."""
    step = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / 127
    return tl.floor(x * (1 / step)[:, None] + 0.5).to(tl.int8), step
