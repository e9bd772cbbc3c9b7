"""What a host tells of one attention call."""

from typing import NamedTuple

from torch import Tensor

from ..masks.layout import Layout


class Sample(NamedTuple):
    """Where one sample's tokens lie, and how noisy it is."""

    layout: Layout
    noise: float
    length: int | None = None  # of its tokens before the padding; None if the model pads none


class Call(NamedTuple):
    """One layer's attention. Tensors are [batch, heads, tokens, dim]; keys may have fewer heads, and more tokens."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    layer: int
    samples: list[Sample]  # empty if they are unknown
    is_padded: bool = False  # whether the samples' lengths hold even with no mask
    frame_keys: int = 0  # after the video's, of which each of its last frames sees one frame
