"""What sparsevid needs to know about a video transformer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..masks.layout import Grid, Segment
from ..routing.call import Call
from ..routing.function import DENSE_ABOVE
from ..routing.wire import Inputs

Config = Any  # the transformer's
Attend = Callable[[Call], Tensor]


def flow_noise(config: Config, inputs: Inputs) -> Tensor:
    return inputs["timestep"].float() / 1000


@dataclass(frozen=True)
class VideoModel:
    """One row of the table of models. docs/models.md describes the fields."""

    attention: str
    grid: Callable[[Config, Inputs], Grid] | None = None
    noise: Callable[[Config, Inputs], Tensor] = flow_noise
    dense_above: float | Callable[[Config], float] = DENSE_ABOVE
    video_start: Callable[[Config, Inputs], int] | None = None
    text_lengths: Callable[[Config, Inputs], Tensor | None] | None = None
    given_frames: Callable[[Config, Inputs], Tensor | None] | None = None
    own_sparsity_argument: str | None = None
    squares_padding_mask: bool = False
    shards_video_only: bool = False
    side_branch: str | None = None
    layout: Callable[[Config, Inputs], Sequence[Segment]] | None = None
    shards_text: bool = False
    latents: str = "hidden_states"
    # For the table's own rows. This rearranges a layer's call, and may stand for a block mask of flex attention.
    around_call: Callable[[Config, Call, Attend], Tensor] | None = None
    knows_block_mask: bool = False

    def __post_init__(self) -> None:
        if (self.grid is None) == (self.layout is None) or (self.layout and self.video_start):
            raise ValueError("a VideoModel takes either a grid, with a video_start if it needs one, or a layout")

    def dense_above_for(self, config: Config) -> float:
        return self.dense_above(config) if callable(self.dense_above) else self.dense_above
