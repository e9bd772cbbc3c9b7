"""The two operators behind which everything that varies by step or layer hides from torch.compile."""

import itertools
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .layout import SampleLayout, pack, unpack

if TYPE_CHECKING:
    from .attachment import Attachment

# Operators take only tensors and numbers, so they find their attachment by a key.
_ATTACHMENTS: "weakref.WeakValueDictionary[int, Attachment]" = weakref.WeakValueDictionary()
_KEYS = itertools.count()
# A CUDA graph would replay one step's branch on every step.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def new_handles(attachment: "Attachment", layers: int) -> list[Tensor]:
    """(key, layer) for each layer. As tensors, so that all layers share one compiled graph."""
    key = next(_KEYS)
    _ATTACHMENTS[key] = attachment
    return [torch.tensor([key, layer], device="cpu") for layer in range(layers)]


@torch.library.custom_op("sparsevid::read_layout", mutates_args=(), tags=_TAGS)
def read_layout(handle: Tensor, names: str, tensors: list[Tensor], numbers: list[int]) -> Tensor:
    """`names` label the tensors, of which hidden_states is first, and then the numbers."""
    inputs = dict(zip(names.split(), [*tensors, *numbers], strict=True))
    return pack(_ATTACHMENTS[int(handle[0])].read_layouts(inputs))


@read_layout.register_fake
def _(handle: Tensor, names: str, tensors: list[Tensor], numbers: list[int]) -> Tensor:
    return handle.new_empty(tensors[0].shape[0], len(SampleLayout._fields), dtype=torch.float64)


@torch.library.custom_op("sparsevid::video_attention", mutates_args=(), tags=_TAGS)
def video_attention(
    handle: Tensor,
    layout: Tensor,
    first_sample: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    """Takes [batch, heads, tokens, dim] and returns [batch, tokens, heads, dim]."""
    key, layer = handle.tolist()
    samples = unpack(layout)
    # Some processors attend one sample at a time. A mask for part of the batch could be any sample's.
    samples = samples[first_sample : first_sample + len(q)] if mask is None else samples
    out = _ATTACHMENTS[key].attend(layer, samples if len(samples) == len(q) else [], q, k, v, mask, scale)
    return out.transpose(1, 2).contiguous()


@video_attention.register_fake
def _(handle: Tensor, layout: Tensor, first_sample: int, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
