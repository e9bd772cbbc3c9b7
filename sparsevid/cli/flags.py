"""Command-line flags for the generation options and the attention settings."""

import argparse
from collections.abc import Iterable
from typing import Any

from ..recipes.options import GENERATION_NAMES, parse_values
from ..settings import SETTING_NAMES

_HELP = {
    "model": "hub id or folder of a diffusers pipeline (default: the built-in demo)",
    "height": "in pixels",
    "width": "in pixels",
    "frames": "length of the video",
    "steps": "denoising steps",
    "seed": "of the noise (default: 0)",
    "guidance": "guidance scale",
    "true_cfg": "HunyuanVideo's classifier-free guidance scale",
    "negative_prompt": "what to steer away from",
    "fps": "frames per second",
    "image": "first frame, for image-to-video",
    "last_image": "last frame",
    "pose_video": "for Wan Animate",
    "face_video": "for Wan Animate",
    "lora": "hub id, folder or file of a LoRA",
    "device": "cpu, cuda, npu, ... (default: the accelerator, if any)",
    "dtype": "fp32, bf16 or fp16 (default: fp32 on a CPU, else bf16)",
    "offload": "none, model, group or sequential",
    "sparsity": "share of the video attention that is not computed exactly (default: 0.5)",
    "tolerance": "relative attention error to aim for, such as 0.05, instead of a sparsity",
    "frame": "auto, none, or L,R,T,B in blocks",
    "block_shape": "queries x keys, such as 128x512",
    "order": "auto, content, tiles or raster",
    "ranking": "error or pooled",
    "tail": "keys per centroid of a skipped block; off drops it",
    "precision": "auto, full or int8: of the scores on an NVIDIA GPU",
    "backend": "auto, cpu, triton, cudnn, blitz, torch_npu or reference",
    "dense_above": "noise level, from 0 to 1, above which attention is dense",
    "dense_layers": "leading layers that stay dense (default: 1)",
    "min_tokens": "shorter videos run dense",
}


def add_flags(parser: argparse.ArgumentParser, title: str, names: Iterable[str]) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        group.add_argument("--" + name.replace("_", "-"), help=_HELP[name], metavar="X")


def given_values(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in (*GENERATION_NAMES, *SETTING_NAMES)}
    return parse_values({name: text for name, text in given.items() if text is not None})


def quieten_libraries(demo: bool) -> None:
    """The demo loads in a moment, so its loading bars are noise."""
    import diffusers
    import transformers

    if demo:
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
