"""One call of a back end: the kept blocks, and the text and tail that share their softmax."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .sabi import block_count

BlockShape = tuple[int, int]


class Case(NamedTuple):
    """What decides whether a back end can take a call."""

    device: torch.device
    dtype: torch.dtype
    dim: int
    block_shape: BlockShape


class KeysValues(NamedTuple):
    k: Tensor
    v: Tensor


class Tail(NamedTuple):
    """Stands in for skipped blocks: the mean key and value of each run of `group` tokens."""

    k: Tensor
    v: Tensor
    group: int

    @classmethod
    def pool(cls, k: Tensor, v: Tensor, group: int) -> "Tail":
        return cls(group_means(k, group), group_means(v, group), group)


class ExtraKeys(NamedTuple):
    """Keys outside the blocks. A row skips one if it keeps that key's `block`, which is -1 for text."""

    k: Tensor
    v: Tensor
    bias: Tensor
    block: Tensor


@dataclass(frozen=True)
class Problem:
    """Tensors are [batch, heads, tokens, dim]. `sabi` is trusted, and its rows ascend."""

    q: Tensor
    k: Tensor
    v: Tensor
    sabi: Tensor
    block_shape: BlockShape
    scale: float
    text: KeysValues | None = None
    tail: Tail | None = None

    @property
    def columns(self) -> int:
        return block_count(self.k.shape[2], self.block_shape[1])

    def extra_keys(self) -> ExtraKeys:
        """The tail, then the text, as one list."""
        device = self.q.device
        tail = self.tail or Tail(self.k[:, :, :0], self.v[:, :, :0], 1)
        text = self.text or KeysValues(self.k[:, :, :0], self.v[:, :, :0])
        starts = torch.arange(tail.k.shape[2], dtype=torch.int32, device=device) * tail.group
        text_blocks = torch.full((text.k.shape[2],), -1, dtype=torch.int32, device=device)
        sizes = (self.k.shape[2] - starts).clamp(max=tail.group)
        return ExtraKeys(
            k=torch.cat([tail.k, text.k], 2),
            v=torch.cat([tail.v, text.v], 2),
            bias=torch.cat([sizes, torch.ones_like(text_blocks)]).float().log(),
            block=torch.cat([starts // self.block_shape[1], text_blocks]),
        )


def group_means(x: Tensor, group: int, dtype: torch.dtype | None = None) -> Tensor:
    """The mean of each run of `group` tokens; the last run may be shorter."""
    whole = x.shape[-2] // group
    means = x[..., : whole * group, :].unflatten(-2, (whole, group)).mean(-2, dtype=dtype)
    if whole * group == x.shape[-2]:
        return means
    return torch.cat([means, x[..., whole * group :, :].mean(-2, keepdim=True, dtype=dtype)], -2)
