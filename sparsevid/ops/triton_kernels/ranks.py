"""Finds the number of a given rank among many, a byte of its bits at a time, without sorting them.

`origin` is the leading bits that the 256 bins of a pass count from: FIRST_ORIGIN, then 256 times the last pass's bin.
"""

import triton
import triton.language as tl

PASSES, BINS, FIRST_ORIGIN = tl.constexpr(4), tl.constexpr(256), tl.constexpr(-128)


@triton.jit
def sortable(x):
    """int32 that are ordered as the fp32 `x` is."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def count_bins(keys, inside, origin, passes_done):
    bins = (keys >> (24 - 8 * passes_done)) - origin
    return tl.histogram(bins & 255, BINS, mask=inside & (bins >= 0) & (bins < BINS))


@triton.jit
def find_bin(counts, rank):
    """The bin that holds the number of `rank`, counted from 0, and its rank within that bin."""
    before = tl.cumsum(counts, 0) <= rank
    return tl.sum(before.to(tl.int32)), rank - tl.sum(tl.where(before, counts, 0))


@triton.jit
def up_to_border(keys, inside, border, ties_left):
    """Which keys lie below `border`, or are among the first `ties_left` on it; and how many ties are left then."""
    ties = (inside & (keys == border)).to(tl.int32)
    chosen = inside & ((keys < border) | ((ties != 0) & (tl.cumsum(ties, 0) <= ties_left)))
    return chosen, ties_left - tl.sum(ties)
