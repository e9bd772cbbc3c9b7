"""The frames and the sound in a pipeline's output, whose names and shapes differ by family."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .clip import Clip


def clip_of(pipe: Any, output: Any, fps: float) -> Clip:
    """`output` is a classic pipeline's record, or a modular pipeline's state."""
    frames = np.asarray(_first(output, "frames", "videos", "video"))
    frames = frames[0] if frames.ndim == 5 else frames
    if not np.isfinite(frames).all():
        raise ValueError("the video holds NaN: the model overflowed, so try --dtype bf16 or fp32")
    sound = None
    if (audio := _first(output, "audio")) is not None:
        samples = np.atleast_2d(torch.as_tensor(audio[0]).float().cpu().numpy())
        if not np.isfinite(samples).all():
            raise ValueError("the sound holds NaN: the model overflowed, so try --dtype bf16 or fp32")
        sound = samples, _sample_rate(pipe, output)
    return Clip((frames.clip(0, 1) * 255).round().astype(np.uint8), fps, sound)


def _first(output: Mapping[str, Any], *names: str) -> Any:
    return next((value for name in names if (value := output.get(name)) is not None), None)


def _sample_rate(pipe: Any, output: Any) -> int:
    rate = output.get("sampling_rate") or getattr(pipe, "audio_sample_rate", None)
    return rate or pipe.vocoder.config.output_sampling_rate
