"""Cosmos 1 and 2, and Cosmos 3, whose video attends to the text but not the text to it."""

import torch
from torch import Tensor

from ...masks.layout import Segment, Video
from ...routing.samples import fully_marked
from ..model import Config, Inputs


def given_frames(config: Config, inputs: Inputs) -> Tensor | None:
    return fully_marked(inputs["condition_mask"]) if "condition_mask" in inputs else None


def noise(config: Config, inputs: Inputs) -> Tensor:
    """sigma / (1 + sigma). Cosmos 1, the only one with learned positions, passes ln(sigma) / 4."""
    timestep = inputs["timestep"].float()
    return (4 * timestep).sigmoid() if config.extra_pos_embed_type else timestep


def omni_layout(config: Config, inputs: Inputs) -> list[Segment]:
    """Text, any control videos, the video, and then sound or actions."""
    return [inputs["und_len"], *(Video(*shape) for shape in inputs["vision_token_shapes"]), ...]


def omni_noise(config: Config, inputs: Inputs) -> Tensor:
    """When it predicts actions from a video, only those are noisy."""
    timesteps = [inputs[name].flatten() for name in ("vision_timesteps", "action_timesteps") if name in inputs]
    return torch.cat(timesteps).max() * config.timestep_scale


def omni_given_frames(config: Config, inputs: Inputs) -> Tensor:
    noisy = inputs["vision_noisy_frame_indexes"][-1]
    return ~torch.isin(torch.arange(inputs["vision_token_shapes"][-1][0], device=noisy.device), noisy)[None]
