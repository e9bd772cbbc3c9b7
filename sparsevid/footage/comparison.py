"""One pass of the encoder under given settings, timed."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..masks.layout import Layout, Video
from ..ops.devices import synchronized_clock
from ..routing.call import Call, Sample
from ..routing.router import Observation, Router
from ..routing.stats import Stats
from ..settings import Settings
from .vjepa import encode, grid_of

# An encoder has no noise level, and every layer is to be measured.
NO_SCHEDULE = {"dense_above": 1, "dense_layers": 0, "min_tokens": 0}


@dataclass(frozen=True)
class Pass:
    output: Tensor
    seconds: float
    attention_seconds: float
    stats: Stats


def run_pass(encoder: Any, pixels: Tensor, settings: Settings, label: str) -> Pass:
    layer_seconds: list[float] = []

    def observe(seen: Observation) -> None:
        layer_seconds.append(seen.seconds)
        if sys.stderr.isatty():
            print(f"{label}: layer {len(layer_seconds)} of {len(encoder.layer)}  ", end="\r", file=sys.stderr)

    router = Router(settings.updated(NO_SCHEDULE), observer=observe)
    sample = Sample(Layout(Video(*grid_of(pixels))), noise=0)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        call = Call(q, k, v, None, q.shape[3] ** -0.5, len(layer_seconds), [sample])
        return router.attend(call, 1, torch.nn.functional.scaled_dot_product_attention)

    start = synchronized_clock(pixels.device)
    output = encode(encoder, pixels, attend).float()
    return Pass(output, synchronized_clock(pixels.device) - start, sum(layer_seconds), router.stats)


def warm_up(encoder: Any, pixels: Tensor, settings: Settings) -> None:
    """One layer, untimed, takes the cost of the self-check, compiling and cold caches."""
    layers, encoder.layer = encoder.layer, encoder.layer[:1]
    try:
        run_pass(encoder, pixels, settings, "warm-up")
    finally:
        encoder.layer = layers
