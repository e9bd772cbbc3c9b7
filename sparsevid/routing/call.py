"""What a host tells of one attention call."""

import math
from typing import NamedTuple

from torch import Tensor

from ..masks.frame import Grid


class SampleLayout(NamedTuple):
    """Where one sample's tokens lie, and how noisy it is."""

    frames: int
    height: int
    width: int
    video_start: int
    text_length: int  # real tokens after the video; -1 if the model pads none
    leading_given: int
    trailing_given: int
    noise: float

    @property
    def grid(self) -> Grid:
        return self.frames, self.height, self.width

    @property
    def video_stop(self) -> int:
        return self.video_start + math.prod(self.grid)


class Call(NamedTuple):
    """One layer's attention. Tensors are [batch, heads, tokens, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    layer: int
    samples: list[SampleLayout]  # empty if they are unknown
