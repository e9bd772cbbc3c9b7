"""Copies keys and values into their order, since the attention kernel reads each of them many times."""

import triton
import triton.language as tl

from .loads import centred, gather_rows, load_channels, load_order, to_int8


@triton.jit(do_not_specialize=["order_head", "keys"], do_not_specialize_on_alignment=["Order"])
def ordered_copy(
    K, V, Order, OutK, OutV, MeanQ, MeanK, Balance, ValueSteps, KeySteps, KeyBias,
    k_head, k_token, v_head, v_token, order_head, keys,
    DIM: tl.constexpr, WIDE_DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One program for each tile of keys and head. Given `Balance`, it prepares int8 scores as ops/int8.py does."""
    first, head = tl.program_id(0) * TILE, tl.program_id(1).to(tl.int64)
    tokens = load_order(Order + head * order_head, first, keys, TILE)
    k = gather_rows(K + head * k_head, k_token, tokens, 0, WIDE_DIM, DIM)
    v = gather_rows(V + head * v_head, v_token, tokens, 0, WIDE_DIM, DIM)
    places, features = head * keys + first + tl.arange(0, TILE), tl.arange(0, WIDE_DIM)
    if Balance is not None:
        offsets = centred(k, load_channels(MeanK, head, DIM, WIDE_DIM), DIM, WIDE_DIM)
        k, step = to_int8(offsets * load_channels(Balance, head, DIM, WIDE_DIM))
        v = (v / load_channels(ValueSteps, head, DIM, WIDE_DIM)).to(tl.float16)
        tl.store(KeySteps + places, step, tokens >= 0)
        tl.store(KeyBias + places, tl.sum(offsets * load_channels(MeanQ, head, DIM, WIDE_DIM), 1), tokens >= 0)
    targets, real = places[:, None] * DIM + features[None, :], (tokens[:, None] >= 0) & (features[None, :] < DIM)
    tl.store(OutK + targets, k, real)
    tl.store(OutV + targets, v, real)
