"""The operators behind which everything that varies by step or layer hides from torch.compile."""

import itertools
import weakref
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from . import wire
from .call import Call, Sample
from .fit import fitted_layouts
from .router import Router


class Request(NamedTuple):
    """A call as its operator got it, with the samples of the whole forward."""

    call: Call
    first_sample: int  # for hosts that attend to one sample at a time
    scale: float | None  # as the host gave it
    dense_backend: str


class Server(Protocol):
    """Does the operators' work for one model."""

    router: Router

    def _read_samples(self, inputs: wire.Inputs, batch: int) -> list[Sample]: ...

    def _serve(self, request: Request) -> Tensor: ...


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
def read_layout(handle: Tensor, batch: int, paths: str, tensors: list[Tensor], numbers: list[int]) -> Tensor:
    """From a forward's flattened inputs to its packed samples."""
    return wire.packed(SERVERS[int(handle[0])]._read_samples(wire.rebuilt(paths, tensors, numbers), batch))


@read_layout.register_fake
def _(handle: Tensor, batch: int, *_: object) -> Tensor:
    return torch.empty(batch, wire.SAMPLE_SIZE, dtype=torch.float64, device="cpu")


@torch.library.custom_op("sparsevid::next_handle", mutates_args=(), tags=_TAGS)
def next_handle(handle: Tensor, layout: Tensor, queries: int, keys: int) -> Tensor:
    """The next layer's, if a call of that size is the video's self-attention."""
    (key, layer), samples = handle.tolist(), wire.unpacked(layout)
    return new_handle(key, layer + (fitted_layouts(samples, queries, keys, is_padded=True) is not None))


@next_handle.register_fake
def _(handle: Tensor, *_: object) -> Tensor:
    return torch.empty_like(handle)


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
    call = Call(q, k, v, mask, q.shape[3] ** -0.5 if scale is None else scale, layer, wire.unpacked(layout))
    return SERVERS[key]._serve(Request(call, first_sample, scale, dense_backend)).transpose(1, 2).contiguous()


@video_attention.register_fake
def _(handle: Tensor, layout: Tensor, first_sample: int, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
