"""What several families share."""

import torch
from torch import Tensor

from ...masks.layout import Grid
from ...routing.samples import fully_marked
from ..model import Config, Inputs

FIRST_FRAME = torch.tensor([[True]], device="cpu")


def patched(config: Config, frames: int, height: int, width: int) -> Grid:
    patch = config.patch_size
    if isinstance(patch, int):
        patch = (config.get("patch_size_t") or 1, patch, patch)
    return frames // patch[0], height // patch[1], width // patch[2]


def channels_first_grid(config: Config, inputs: Inputs) -> Grid:
    return patched(config, *inputs["hidden_states"].shape[2:])


def frames_first_grid(config: Config, inputs: Inputs) -> Grid:
    _, frames, _, height, width = inputs["hidden_states"].shape
    return patched(config, frames, height, width)


def channels_last_grid(config: Config, inputs: Inputs) -> Grid:
    return patched(config, *inputs["hidden_states"].shape[1:4])


def leading_text(config: Config, inputs: Inputs) -> int:
    return sum(
        inputs[name].shape[1] for name in ("encoder_hidden_states", "encoder_hidden_states_t5") if name in inputs
    )


def real_text(config: Config, inputs: Inputs) -> Tensor:
    return inputs["encoder_attention_mask"].sum(1, dtype=torch.int)


def first_frame_if_concatenated(config: Config, inputs: Inputs) -> Tensor | None:
    concatenated = config.in_channels > (config.out_channels or config.in_channels)
    return FIRST_FRAME if concatenated or config.get("image_condition_type") else None


def marked_by_last_channel(config: Config, inputs: Inputs) -> Tensor | None:
    concatenated = config.in_channels > (config.out_channels or config.in_channels)
    return fully_marked(inputs["hidden_states"][:, -1:]) if concatenated else None
