"""The two operators behind which everything that varies by step or layer hides from torch.compile."""

import itertools
import weakref
from typing import Protocol

import torch
from torch import Tensor

from ..routing.call import SampleLayout
from ..routing.router import Router
from .model import Inputs


class Server(Protocol):
    """Does the operators' work for one transformer."""

    router: Router

    def read_layouts(self, inputs: Inputs) -> list[SampleLayout]: ...

    def attend(
        self,
        layer: int,
        samples: list[SampleLayout],
        qkv: tuple[Tensor, Tensor, Tensor],
        mask: Tensor | None,
        scale: float | None,
        dense_backend: str,
    ) -> Tensor: ...


# Operators take only tensors, numbers and strings, so they find their server by a key.
SERVERS: "weakref.WeakValueDictionary[int, Server]" = weakref.WeakValueDictionary()
_KEYS = itertools.count()
# A CUDA graph would replay one step's branch on every step.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def register(server: Server) -> int:
    key = next(_KEYS)
    SERVERS[key] = server
    return key


def new_handle(key: int, layer: int) -> Tensor:
    """As a tensor, so that all layers share one compiled graph."""
    return torch.tensor([key, layer], device="cpu")


@torch.library.custom_op("sparsevid::read_layout", mutates_args=(), tags=_TAGS)
def read_layout(handle: Tensor, names: str, tensors: list[Tensor], numbers: list[int]) -> Tensor:
    """`names` label the tensors, of which hidden_states is first, and then the numbers.

    The result is a CPU tensor, which a compiled graph can pass from layer to layer without specialising on it.
    """
    inputs = dict(zip(names.split(), [*tensors, *numbers], strict=True))
    return torch.tensor(SERVERS[int(handle[0])].read_layouts(inputs), dtype=torch.float64, device="cpu")


@read_layout.register_fake
def _(handle: Tensor, names: str, tensors: list[Tensor], numbers: list[int]) -> Tensor:
    return torch.empty(tensors[0].shape[0], len(SampleLayout._fields), dtype=torch.float64, device="cpu")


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
    dense_backend: str,
) -> Tensor:
    """Takes [batch, heads, tokens, dim] and returns [batch, tokens, heads, dim]."""
    key, layer = handle.tolist()
    samples = [SampleLayout._make([*map(int, counts), noise]) for *counts, noise in layout.tolist()]
    # Some processors attend one sample at a time. A mask for part of the batch could be any sample's.
    if mask is None:
        samples = samples[first_sample : first_sample + len(q)]
    if len(samples) != len(q):
        samples = []
    return SERVERS[key].attend(layer, samples, (q, k, v), mask, scale, dense_backend).transpose(1, 2).contiguous()


@video_attention.register_fake
def _(handle: Tensor, layout: Tensor, first_sample: int, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
