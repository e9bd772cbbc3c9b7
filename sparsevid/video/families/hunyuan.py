"""HunyuanVideo, Framepack and version 1.5."""

import math

from torch import Tensor

from ...ops.sabi import block_count
from ..model import Config, Inputs
from .common import real_text


def dense_above(config: Config) -> float:
    """Image-to-video runs at flow shift 17, text-to-video at 7."""
    return 0.98 if config.image_condition_type else 0.95


def framepack_history(config: Config, inputs: Inputs) -> int:
    patches = {"latents_clean": (1, 2, 2), "latents_history_2x": (2, 4, 4), "latents_history_4x": (4, 8, 8)}
    return sum(
        math.prod(map(block_count, inputs[name].shape[2:], patch)) for name, patch in patches.items() if name in inputs
    )


def framepack_text(config: Config, inputs: Inputs) -> Tensor:
    return real_text(config, inputs) + inputs["image_embeds"].shape[1]


def text_of_1_5(config: Config, inputs: Inputs) -> Tensor:
    """An all-zero image stands for none, and is masked."""
    image = inputs["image_embeds"]
    prompts = sum(inputs[name].bool().sum(1) for name in ("encoder_attention_mask", "encoder_attention_mask_2"))
    return prompts + image.any() * image.shape[1]
