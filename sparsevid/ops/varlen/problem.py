"""One call of variable-length attention."""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lengths:
    """Known on the host, so that no layer waits for the device."""

    sizes: tuple[int, ...]

    @functools.cached_property
    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate(self.sizes)]

    def bounds_on(self, device: torch.device) -> Tensor:
        return torch.tensor(self.bounds, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


@dataclass(frozen=True)
class PackedProblem:
    q: Tensor
    k: Tensor
    v: Tensor
    q_lengths: Lengths
    k_lengths: Lengths
    scale: float
    causal: bool = False
    bias: Tensor | None = None  # [heads or 1, span, span]
    positions: Tensor | None = None  # each token's index into `bias`; by default, its place in its sequence
    dropout_p: float = 0.0

    def keys_for_every_head(self) -> tuple[Tensor, Tensor]:
        groups = self.q.shape[1] // self.k.shape[1]
        if groups == 1:
            return self.k, self.v
        return self.k.repeat_interleave(groups, 1), self.v.repeat_interleave(groups, 1)
