"""Moves tokens between a padded batch and a packed list."""

import functools

import torch
from torch import Tensor

from ..ops.varlen import Lengths


class Packing:
    """The True tokens of a [batch, tokens] mask, in order."""

    def __init__(self, real: Tensor) -> None:
        self.real = real.bool().cpu()
        self.lengths = Lengths(tuple(self.real.sum(1).tolist()))
        self.index = self.real.flatten().nonzero()[:, 0].to(real.device)

    @functools.cached_property
    def started(self) -> Tensor:
        """True from each row's first real token on."""
        return self.real.cumsum(1) > 0

    @functools.cached_property
    def offsets(self) -> Tensor:
        """Each token's distance from its row's first."""
        return (self.started.cumsum(1) - 1)[self.real]

    @functools.cached_property
    def span(self) -> int:
        return int(self.offsets.max()) + 1

    @functools.cached_property
    def has_holes(self) -> bool:
        return not torch.equal(self.offsets, (self.real.cumsum(1) - 1)[self.real])

    def pack(self, x: Tensor) -> Tensor:
        """[batch or 1, tokens, ...] to [real tokens, ...]."""
        index = self.index.to(x.device)
        return x.expand(len(self.real), *x.shape[1:])[index // x.shape[1], index % x.shape[1]]

    def pad(self, x: Tensor) -> Tensor:
        """The inverse, with zeros for the padding."""
        padded = x.new_zeros(self.real.numel(), *x.shape[1:]).index_copy_(0, self.index.to(x.device), x)
        return padded.unflatten(0, self.real.shape)
