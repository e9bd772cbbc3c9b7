"""What sparsevid needs to know about a video transformer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..masks.frame import Grid

# The transformer's config, and the tensors and whole numbers that its forward was given, by name.
Config = Any
Inputs = Mapping[str, Any]


def flow_noise(config: Config, inputs: Inputs) -> Tensor:
    return inputs["timestep"].float() / 1000


@dataclass(frozen=True)
class VideoModel:
    """One row of the table of models. docs/models.md describes the fields."""

    attention: str
    grid: Callable[[Config, Inputs], Grid]
    noise: Callable[[Config, Inputs], Tensor] = flow_noise
    dense_above: float | Callable[[Config], float] = 0.95
    video_start: Callable[[Config, Inputs], int] | None = None
    text_lengths: Callable[[Config, Inputs], Tensor] | None = None
    given_frames: Callable[[Config, Inputs], Tensor | None] | None = None
    own_sparsity_argument: str | None = None
    squares_padding_mask: bool = False
    shards_video_only: bool = False
    side_branch: str | None = None

    def dense_above_for(self, config: Config) -> float:
        return self.dense_above(config) if callable(self.dense_above) else self.dense_above
