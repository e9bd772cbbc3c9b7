"""The presets' models at their true width, as diffusers' classes, and the shapes of their inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.mochi.pipeline_mochi import linear_quadratic_schedule
from torch import Tensor

from ..masks.layout import Grid

REAL_TEXT = 40  # tokens of a typical prompt

Inputs = dict[str, Any]
Random = Callable[..., Tensor]


def _shifted(steps: int, shift: float) -> np.ndarray:
    even = np.linspace(1, 0, steps + 1)[:-1]
    return shift * even / (1 + (shift - 1) * even)


@dataclass(frozen=True)
class Architecture:
    transformer: str
    stacks: dict[str, tuple[str, int]]  # for each list of blocks: the config's key for its length, and that length
    inputs: Callable[[Random, Grid], Inputs]
    config: dict[str, Any] = field(default_factory=dict)  # where it is not the class's default
    stride: tuple[float, int] = (4, 16)  # frames and pixels for each token
    shift: float = 1.0
    noise: Callable[[int, float], np.ndarray] = _shifted  # from the steps and the shift

    def grid(self, frames: int, height: int, width: int) -> Grid:
        return math.ceil(frames / self.stride[0]), height // self.stride[1], width // self.stride[1]


def _plain(channels: int, text: tuple[int, int], patch: int = 2, masked: bool = False) -> Callable[..., Inputs]:
    def inputs(random: Random, grid: Grid) -> Inputs:
        latents = random(1, channels, grid[0], patch * grid[1], patch * grid[2])
        mask = {"encoder_attention_mask": _mask(text[0], latents)} if masked else {}
        return {"hidden_states": latents, "encoder_hidden_states": random(1, *text), **mask}

    return inputs


def _mask(tokens: int, like: Tensor) -> Tensor:
    return (torch.arange(tokens, device=like.device) < REAL_TEXT)[None]


def _hunyuan(random: Random, grid: Grid) -> Inputs:
    return _plain(16, (256, 4096), masked=True)(random, grid) | {
        "pooled_projections": random(1, 768),
        "guidance": random(1),
    }


def _hunyuan15(random: Random, grid: Grid) -> Inputs:
    glyphs = random(1, 256, 1472)
    return _plain(65, (1000, 3584), patch=1, masked=True)(random, grid) | {
        "encoder_hidden_states_2": glyphs,
        "encoder_attention_mask_2": _mask(256, glyphs),
        "image_embeds": random(1, 729, 1152).zero_(),
    }


def _rotary(random: Random, grid: Grid) -> Inputs:
    angles = random(math.prod(grid), 64)
    return {"image_rotary_emb": (angles.cos(), angles.sin())}


def _cogvideox(random: Random, grid: Grid) -> Inputs:
    inputs = _plain(16, (226, 4096))(random, grid) | _rotary(random, grid)
    return inputs | {"hidden_states": inputs["hidden_states"].transpose(1, 2)}


def _ltx(random: Random, grid: Grid, text: tuple[int, int] = (128, 4096)) -> Inputs:
    latents, size = random(1, math.prod(grid), 128), dict(zip(("num_frames", "height", "width"), grid, strict=True))
    prompt = {"encoder_hidden_states": random(1, *text), "encoder_attention_mask": _mask(text[0], latents).int()}
    return {"hidden_states": latents, **prompt, **size}


def _ltx2(random: Random, grid: Grid) -> Inputs:
    sound = {"audio_hidden_states": random(1, 8 * grid[0], 128), "audio_num_frames": 8 * grid[0]}
    return _ltx(random, grid, (1024, 3840)) | sound | {"audio_encoder_hidden_states": random(1, 1024, 3840)}


def _kandinsky(random: Random, grid: Grid) -> Inputs:
    latents = random(1, grid[0], 2 * grid[1], 2 * grid[2], 33)
    return {
        "hidden_states": latents,
        "encoder_hidden_states": random(1, REAL_TEXT, 3584),
        "pooled_projections": random(1, 768),
        "visual_rope_pos": [torch.arange(size, device=latents.device) for size in grid],
        "text_rope_pos": torch.arange(REAL_TEXT, device=latents.device),
    }


def _minimax(random: Random, grid: Grid) -> Inputs:
    """From text alone. Its two channels of audio have about 11 tokens for each latent frame."""
    counts = REAL_TEXT, 11 * grid[0], math.prod(grid)
    latents = random(1, counts[2], 96)
    text, audio, video = torch.arange(sum(counts), device=latents.device).split(counts)
    clock = [torch.arange(size, device=latents.device).float() for size in grid]
    frames = torch.cartesian_prod(5 / 3 * clock[0], *clock[1:])
    return {
        "hidden_states": latents,
        "audio_hidden_states": random(1, counts[1], 32),
        "encoder_hidden_states": random(1, REAL_TEXT, 5120),
        "timestep": frames.new_full((1,), 0.5),
        "timestep_indices": video.new_zeros(sum(counts)),
        "token_tags": torch.cat([torch.full_like(rows, tag) for rows, tag in ((text, 1), (audio, 2), (video, 0))]),
        "position_ids": torch.cat([frames.new_zeros(sum(counts[:2]), 3), frames]),
        **{"text_indices": text, "audio_indices": audio, "video_indices": video},
    }


def _mochi_noise(steps: int, shift: float) -> np.ndarray:
    return np.array(linear_quadratic_schedule(steps, 0.025))


def _cosmos_noise(steps: int, shift: float) -> np.ndarray:
    """Karras et al.'s levels, from 80 to 0.002."""
    sigmas = np.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), steps) ** 7
    return sigmas / (1 + sigmas)


def _blocks(count: int, name: str = "transformer_blocks") -> dict[str, tuple[str, int]]:
    return {name: ("num_layers", count)}


_WAN_14B = Architecture("Wan", _blocks(40, "blocks"), _plain(16, (512, 4096)), shift=3)
_WAN_5B = {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
_KANDINSKY = {"in_visual_dim": 16, "out_visual_dim": 16, "model_dim": 1792, "ff_dim": 7168, "visual_cond": True}

# By the start of the last part of the hub id, the longest match first.
ARCHITECTURES = {
    "wan2.1-t2v-1.3b": replace(
        _WAN_14B, stacks=_blocks(30, "blocks"), config={"num_attention_heads": 12, "ffn_dim": 8960}
    ),
    "wan2.1-t2v-14b": _WAN_14B,
    "wan2.2-t2v-a14b": _WAN_14B,
    "wan2.2-ti2v-5b": Architecture("Wan", _blocks(30, "blocks"), _plain(48, (512, 4096)), _WAN_5B, (4, 32), 5),
    "skyreels-v2-t2v-14b": replace(
        _WAN_14B, transformer="SkyReelsV2", config={"num_attention_heads": 40, "ffn_dim": 13824}
    ),
    "hunyuanvideo-1.5": Architecture("HunyuanVideo15", _blocks(54), _hunyuan15, shift=5),
    "hunyuanvideo": Architecture(
        "HunyuanVideo", _blocks(20) | {"single_transformer_blocks": ("num_single_layers", 40)}, _hunyuan, shift=7
    ),
    "cogvideox-5b": Architecture(
        "CogVideoX", _blocks(42), _cogvideox, {"num_attention_heads": 48, "use_rotary_positional_embeddings": True}
    ),
    # LTX's shift depends on the tokens; these are its presets'.
    "ltx-video": Architecture("LTXVideo", _blocks(28), _ltx, stride=(8, 32), shift=21),
    "ltx-2": Architecture("LTX2Video", _blocks(48), _ltx2, stride=(8, 32), shift=7.8),
    "mochi-1": Architecture("Mochi", _blocks(48), _plain(12, (256, 4096), masked=True), {}, (6, 16), 1, _mochi_noise),
    "cosmos-1.0-diffusion-7b": Architecture(
        "Cosmos", _blocks(28), _plain(16, (512, 1024)), {"concat_padding_mask": False}, (8, 16), 1, _cosmos_noise
    ),
    "easyanimatev5.1-12b": Architecture(
        "EasyAnimate", _blocks(48), _plain(16, (256, 3584)), {"in_channels": 16, "out_channels": 16, "patch_size": 2}
    ),
    "minimax-h3": Architecture("MiniMaxH3", _blocks(50), _minimax, {"num_refiner_layers": 0}, (17 / 5, 32), 12),
    "allegro": Architecture("Allegro", _blocks(32), _plain(4, (512, 4096))),
    "kandinsky-5.0-t2v-lite": Architecture(
        "Kandinsky5", {"visual_transformer_blocks": ("num_visual_blocks", 32)}, _kandinsky, _KANDINSKY, shift=5
    ),
}


def architecture_of(model: str | None) -> Architecture:
    name = (model or "").replace("\\", "/").rstrip("/").rpartition("/")[2].lower()
    for start, architecture in ARCHITECTURES.items():
        if name.startswith(start):
            return architecture
    raise ValueError(f"the shape of {model or 'the demo model'} is not known: give a preset of a real model")
