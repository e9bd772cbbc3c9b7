"""Whether a call's tensors are the sequence that its layout describes."""

from ..masks.layout import Layout
from .call import Call, Sample
from .reasons import Reason

LONGER_THAN_TEXT = 4096  # tokens


def layouts_of(call: Call) -> list[Layout] | Reason:
    """Each sample's, with no open segment."""
    (batch, heads, queries, dim), (_, key_heads, keys, _) = call.q.shape, call.k.shape
    if not call.samples or not call.k.shape == call.v.shape == (batch, key_heads, keys, dim) or heads % key_heads:
        return Reason.UNKNOWN_LAYOUT
    is_padded = call.is_padded or call.mask is not None
    if layouts := fitted_layouts(call.samples, queries, keys - call.frame_keys, is_padded=is_padded):
        return layouts
    # Cross-attention and text refiners are no cause for a warning. A long self-attention is.
    is_long = keys >= min(LONGER_THAN_TEXT, call.samples[0].layout.video_tokens)
    return Reason.UNKNOWN_LAYOUT if is_long and queries == keys else Reason.NOT_VIDEO


def fitted_layouts(samples: list[Sample], queries: int, keys: int, *, is_padded: bool) -> list[Layout] | None:
    """None unless all fit. A layout may count the padding, or leave it out."""
    layouts = []
    for sample in samples:
        real = min(sample.length, keys) if is_padded and sample.length is not None else keys
        if (layout := sample.layout.closed(real) or sample.layout.closed(keys)) is None:
            return None
        spans = layout.video_spans()
        if not 0 <= keys - queries <= spans[0].start or spans[-1].stop > real:
            return None
        layouts.append(layout)
    return layouts
