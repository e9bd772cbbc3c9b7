"""Runs a loaded pipeline and times it."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..ops.devices import synchronized_clock
from ..recipes.options import Generation
from ..video.pipelines import transformers_of
from .arguments import adapt_to_pipeline, call_arguments, call_parameters
from .clip import Clip
from .loading import find_pipeline_class, load_pipeline

# By the start of the pipeline's name, for those whose call has no frame rate.
_FRAME_RATES = {"HunyuanVideoFramepack": 30, "WanAnimate": 30, "Wan": 16, "Mochi": 30, "Allegro": 15, "EasyAnimate": 8}
_COMMON_FRAME_RATE = 24


@dataclass(frozen=True)
class Render:
    clip: Clip
    seconds: float
    transformer_seconds: float


class Renderer:
    def __init__(self, generation: Generation, device: torch.device) -> None:
        pipeline_class = find_pipeline_class(generation)
        self.device, self.arguments = device, call_arguments(pipeline_class, generation)
        self.pipe = load_pipeline(pipeline_class, generation, device)
        adapt_to_pipeline(self.pipe, generation, self.arguments)
        self.fps = generation.fps or published_frame_rate(self.pipe)

    def call(self, prompt: str, seed: int, **overrides: Any) -> Any:
        # A CPU generator gives the same noise on every device.
        generator = torch.Generator("cpu").manual_seed(seed)
        return self.pipe(prompt=prompt, generator=generator, **{**self.arguments, **overrides})

    def render(self, prompt: str, seed: int) -> Render:
        ticks: list[float] = []

        def tick(*_: object) -> None:
            ticks.append(synchronized_clock(self.device))

        with contextlib.ExitStack() as hooks:
            for transformer in transformers_of(self.pipe).values():
                hooks.enter_context(transformer.register_forward_pre_hook(tick, prepend=True))
                hooks.enter_context(transformer.register_forward_hook(tick))
            start = synchronized_clock(self.device)
            output = self.call(prompt, seed, output_type="np")
            seconds = synchronized_clock(self.device) - start
        frames = np.asarray(output.frames[0])
        if not np.isfinite(frames).all():
            raise ValueError("the video holds NaN: the model overflowed, so try --dtype bf16 or fp32")
        sound = None
        if getattr(output, "audio", None) is not None:
            sound = output.audio[0].float().cpu().numpy(), self.pipe.vocoder.config.output_sampling_rate
        clip = Clip((frames.clip(0, 1) * 255).round().astype(np.uint8), self.fps, sound)
        return Render(clip, seconds, sum(ticks[1::2]) - sum(ticks[::2]))


def published_frame_rate(pipe: Any) -> float:
    parameters, name = call_parameters(type(pipe)), type(pipe).__name__
    for argument in ("frame_rate", "fps"):
        if argument in parameters:
            return float(parameters[argument].default)
    if name.startswith("CogVideoX"):
        return 16 if pipe.transformer.config.patch_size_t else 8
    if pipe.config.get("expand_timesteps"):  # Wan 2.2 TI2V
        return _COMMON_FRAME_RATE
    return next((rate for start, rate in _FRAME_RATES.items() if name.startswith(start)), _COMMON_FRAME_RATE)
