"""V-JEPA 2: an encoder, not a diffusion model, whose attention is learned over space and time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..masks.layout import Grid
from .frames import read_pixels

MODEL = "facebook/vjepa2-vitl-fpc64-256"
FRAMES, SIZE = 64, 256
TUBELET, PATCH = 2, 16  # frames and pixels per token
LEAD_IN = 10  # frames, which are often a fade

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class ReplaceAttention(torch.overrides.TorchFunctionMode):
    """Sends SDPA to `attend`, for an encoder that gives it no mask and the usual scale."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return self.attend(*args[:3])
        return func(*args, **kwargs or {})


def read_clip(path: Path, size: int = SIZE) -> Tensor:
    """[frames, 3, size, size]: up to FRAMES, after as much of the lead-in as the video can spare."""
    pixels = read_pixels(path, LEAD_IN + FRAMES, (size, size), crop=True)[-FRAMES:]
    if len(pixels) < TUBELET:
        raise ValueError(f"{path} has only one frame")
    return pixels[len(pixels) % TUBELET :]


def grid_of(pixels: Tensor) -> Grid:
    return len(pixels) // TUBELET, pixels.shape[2] // PATCH, pixels.shape[3] // PATCH


def load_encoder(size: int = SIZE) -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(MODEL, crop_size=size, attn_implementation="sdpa").encoder.eval()


@torch.no_grad()
def encode(encoder: Any, pixels: Tensor, attend: Attend) -> Tensor:
    """The encoder's output, with `attend` in every layer."""
    with ReplaceAttention(attend):
        return encoder(pixel_values_videos=pixels[None]).last_hidden_state
