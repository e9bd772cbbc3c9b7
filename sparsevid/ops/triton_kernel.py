"""The Triton kernel: flash attention over a row's kept blocks, then its text and tail, in one online softmax."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
SABI_PADDING, SABI_STEP = tl.constexpr(0xFFFF), tl.constexpr(256)
FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def load_rows(  # type: ignore[no-untyped-def]
    base, stride, first, count, ROWS: tl.constexpr, DIM: tl.constexpr, WIDE_DIM: tl.constexpr, RAGGED: tl.constexpr
):
    """[ROWS, WIDE_DIM], zero past DIM and, if RAGGED, past `count`. Only the tile's origin needs 64 bits."""
    rows, features = tl.arange(0, ROWS), tl.arange(0, WIDE_DIM)
    # Row offsets come last: summed with the features first, they spill registers on sm_80.
    pointers = base + first.to(tl.int64) * stride + features[None, :] + rows[:, None] * stride
    if RAGGED:
        tile = tl.load(pointers, (first + rows[:, None] < count) & (features[None, :] < DIM), other=0.0)
    elif DIM < WIDE_DIM:
        tile = tl.load(pointers, features[None, :] < DIM, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _load_features(  # type: ignore[no-untyped-def]
    base, stride, first, count, first_feature, ROWS: tl.constexpr, FEATURES: tl.constexpr, DIM: tl.constexpr
):
    """fp32 [ROWS, FEATURES]: a slice of the rows' features, which a tile in registers cannot give."""
    rows, features = tl.arange(0, ROWS), first_feature + tl.arange(0, FEATURES)
    pointers = base + first.to(tl.int64) * stride + features[None, :] + rows[:, None] * stride
    return tl.load(pointers, (first + rows[:, None] < count) & (features[None, :] < DIM), other=0.0).to(tl.float32)


@triton.jit
def _absorb(out, total, peak, logits, scale, values):  # type: ignore[no-untyped-def]
    """One step of the online softmax, in base 2. `scale` is positive."""
    new_peak = tl.maximum(peak, tl.max(logits, 1) * scale)
    weights = tl.exp2(logits * scale - new_peak[:, None])
    rescale = tl.exp2(peak - new_peak)
    out = tl.dot(weights.to(values.dtype), values, out * rescale[:, None], input_precision="ieee")
    return out, total * rescale + tl.sum(weights, 1), new_peak


@triton.jit
def _absorb_extras(  # type: ignore[no-untyped-def]
    out, total, peak, q, scale, ExtraK, ExtraV, ExtraBias, ExtraBlock, Kept, start, stop,
    DIM: tl.constexpr, WIDE_DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The extra keys from `start` to `stop`, but for the centroids of blocks that this row keeps."""
    # With its invariants hoisted, this loop spills registers on sm_80.
    for step in tl.range(0, tl.cdiv(stop - start, TILE), num_stages=2, disable_licm=True):
        first = start + tl.cast(step, tl.int32) * TILE
        indices = first + tl.arange(0, TILE)
        owner = tl.load(ExtraBlock + indices, indices < stop, other=-1)
        bias = tl.load(ExtraBias + indices, indices < stop, other=-float("inf")) * LOG2_E
        bias = tl.where(tl.load(Kept + owner, owner >= 0, other=0) != 0, -float("inf"), bias)
        k = load_rows(ExtraK, DIM, first, stop, TILE, DIM, WIDE_DIM, True)
        v = load_rows(ExtraV, DIM, first, stop, TILE, DIM, WIDE_DIM, True)
        logits = tl.dot(q, k.T, input_precision="ieee") * scale + bias[None, :]
        out, total, peak = _absorb(out, total, peak, logits, 1.0, v)
    return out, total, peak


@triton.jit
def block_sparse_kernel(  # type: ignore[no-untyped-def]
    Q, K, V, KTiles, VTiles, ExtraK, ExtraV, ExtraBias, ExtraBlock, KeyCovariance, KeyValueCovariance,
    Sabi, Kept, Out, Lse,
    q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token,
    heads, queries, keys, centroids, extras, sabi_width, scale,
    DIM: tl.constexpr, WIDE_DIM: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, TILE_EDGE: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """One program for each tile of queries, head and sample. Rows of `Sabi` ascend."""
    first_query, head, batch = tl.program_id(0) * TILE_Q, tl.program_id(1), tl.program_id(2)
    wide_head, wide_batch = head.to(tl.int64), batch.to(tl.int64)
    sequence = wide_batch * heads + head
    row = sequence * tl.cdiv(queries, BLOCK_Q) + first_query // BLOCK_Q
    Sabi += row * sabi_width
    Kept += row * tl.cdiv(keys, BLOCK_KV)
    K += wide_batch * k_batch + wide_head * k_head
    V += wide_batch * v_batch + wide_head * v_head
    Q += wide_batch * q_batch + wide_head * q_head
    q = load_rows(Q, q_token, first_query, queries, TILE_Q, DIM, WIDE_DIM, True)

    whole_columns, whole_kept = keys // BLOCK_KV, 0
    for start in tl.range(0, sabi_width, SABI_STEP, num_stages=1):
        slots = start + tl.arange(0, SABI_STEP)
        entries = tl.load(Sabi + slots, slots < sabi_width, other=SABI_PADDING).to(tl.int32)
        whole_kept += tl.sum((entries < whole_columns).to(tl.int32))

    # A finite start, so that a tile with no visible key adds nothing instead of NaN.
    peak = tl.full([TILE_Q], -1e30, tl.float32)
    total = tl.zeros([TILE_Q], tl.float32)
    out = tl.zeros([TILE_Q, WIDE_DIM], tl.float32)
    scale *= LOG2_E

    # Whole blocks: nearly all the work, and free of masks.
    for step in range(whole_kept * (BLOCK_KV // TILE_KV)):
        block = tl.load(Sabi + step // (BLOCK_KV // TILE_KV)).to(tl.int32)
        first = block * BLOCK_KV + step % (BLOCK_KV // TILE_KV) * TILE_KV
        if DESCRIPTORS:
            k = KTiles.load([batch, head, first, 0]).reshape(TILE_KV, WIDE_DIM)
            v = VTiles.load([batch, head, first, 0]).reshape(TILE_KV, WIDE_DIM)
        else:
            k = load_rows(K, k_token, first, keys, TILE_KV, DIM, WIDE_DIM, False)
            v = load_rows(V, v_token, first, keys, TILE_KV, DIM, WIDE_DIM, False)
        out, total, peak = _absorb(out, total, peak, tl.dot(q, k.T, input_precision="ieee"), scale, v)

    # The ragged last block, if there is one and this row keeps it.
    keeps_last = tl.load(Kept + whole_columns, whole_columns * BLOCK_KV < keys, other=0) != 0
    for edge in tl.range(0, tl.where(keeps_last, keys % BLOCK_KV, 0), TILE_EDGE, num_stages=1):
        edge_first = whole_columns * BLOCK_KV + edge
        edge_k = load_rows(K, k_token, edge_first, keys, TILE_EDGE, DIM, WIDE_DIM, True)
        edge_v = load_rows(V, v_token, edge_first, keys, TILE_EDGE, DIM, WIDE_DIM, True)
        inside = edge_first + tl.arange(0, TILE_EDGE) < keys
        logits = tl.where(inside[None, :], tl.dot(q, edge_k.T, input_precision="ieee"), -float("inf"))
        out, total, peak = _absorb(out, total, peak, logits, scale, edge_v)

    # The text.
    ExtraK += sequence * extras * DIM
    ExtraV += sequence * extras * DIM
    out, total, peak = _absorb_extras(
        out, total, peak, q, scale, ExtraK, ExtraV, ExtraBias, ExtraBlock, Kept, centroids, extras,
        DIM, WIDE_DIM, TILE_EDGE,
    )  # fmt: skip

    # The tail, with Tail.correction. Lowering the peak for as long as it lasts raises its logits by the boost.
    matrix, matrix_rows = sequence * DIM * DIM, tl.where(centroids > 0, DIM, 0)
    variance = tl.zeros([TILE_Q], tl.float32)
    for feature in tl.range(0, matrix_rows, TILE_EDGE, num_stages=1):
        first_feature = tl.cast(feature, tl.int32)
        part = load_rows(KeyCovariance + matrix, DIM, first_feature, matrix_rows, TILE_EDGE, DIM, WIDE_DIM, True)
        own = _load_features(Q, q_token, first_query, queries, first_feature, TILE_Q, TILE_EDGE, DIM)
        variance += tl.sum(tl.dot(q.to(part.dtype), part.T, input_precision="ieee") * own, 1)
    boost = tl.log2(1 + tl.maximum(variance, 0) * (scale * LN_2) * (scale * LN_2) / 2)
    exact_total, exact_peak = total, peak - boost
    out, total, peak = _absorb_extras(
        out, total, exact_peak, q, scale, ExtraK, ExtraV, ExtraBias, ExtraBlock, Kept, 0, centroids,
        DIM, WIDE_DIM, TILE_EDGE,
    )  # fmt: skip
    weight = (total - exact_total * tl.exp2(exact_peak - peak)) * tl.exp2(-boost / 2) * (scale * LN_2)
    for feature in tl.range(0, matrix_rows, TILE_EDGE, num_stages=1):
        first_feature = tl.cast(feature, tl.int32)
        part = load_rows(KeyValueCovariance + matrix, DIM, first_feature, matrix_rows, TILE_EDGE, DIM, WIDE_DIM, True)
        own = _load_features(Q, q_token, first_query, queries, first_feature, TILE_Q, TILE_EDGE, DIM)
        out = tl.dot((own * weight[:, None]).to(part.dtype), part, out, input_precision="ieee")
    peak += boost

    rows, features = tl.arange(0, TILE_Q), tl.arange(0, WIDE_DIM)
    origin, real = sequence * queries + first_query, first_query + rows < queries
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(Lse + origin + rows, tl.where(total == 0, -float("inf"), (peak + tl.log2(divisor)) * LN_2), real)
    out /= divisor[:, None]
    if Out.dtype.element_ty == tl.float16:
        out = tl.clamp(out, -FP16_MAX, FP16_MAX, propagate_nan=tl.PropagateNan.ALL)
    out = out.to(Out.dtype.element_ty)
    tl.store(
        Out + origin * DIM + (rows[:, None] * DIM + features[None, :]), out, real[:, None] & (features[None, :] < DIM)
    )
