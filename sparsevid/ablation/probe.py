"""Watches a render's attention calls: their time, their error and one of their masks."""

import base64
import statistics
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ..devices import synchronized_clock
from ..ops.sabi import mask_from_sabi
from ..video.route import Observation

PROBED_QUERIES = 128


class Probe:
    def __init__(self) -> None:
        self.attention_seconds = self.own_seconds = 0.0
        self.mask: dict[str, Any] | None = None
        self._errors: dict[float, dict[int, list[float]]] = {}  # by noise level, then layer
        self._layers = 0

    def __call__(self, seen: Observation) -> None:
        call, start = seen.call, synchronized_clock(seen.out.device)
        self.attention_seconds += seen.seconds
        self._layers = max(self._layers, call.layer + 1)
        if call.samples:
            step = self._errors.setdefault(call.samples[0].noise, defaultdict(list))
            for sample in seen.masks:
                step[call.layer].append(_relative_error(seen, sample))
        if self.mask is None and seen.masks:
            self.mask = _first_head_mask(seen)
        self.own_seconds += synchronized_clock(seen.out.device) - start

    def layer_errors(self) -> list[list[float | None]]:
        return [
            [statistics.fmean(step[layer]) if layer in step else None for layer in range(self._layers)]
            for step in self._errors.values()
        ]


def _relative_error(seen: Observation, sample: int) -> float:
    """Relative L2 against exact attention, on video queries spread over the sequence."""
    call, layout = seen.call, seen.call.samples[sample]
    queries = torch.linspace(layout.video_start, layout.video_stop - 1, PROBED_QUERIES, device=call.q.device).long()
    q, k, v, out = (x[sample, None] for x in (call.q, call.k, call.v, seen.out))
    mask = None if call.mask is None else call.mask[sample, None]
    exact = torch.nn.functional.scaled_dot_product_attention(q[:, :, queries], k, v, mask, scale=call.scale).float()
    return float((out[:, :, queries] - exact).norm() / exact.norm().clamp(min=1e-30))


def _first_head_mask(seen: Observation) -> dict[str, Any]:
    plan, sabi = next(iter(seen.masks.values()))
    kept = mask_from_sabi(sabi[:, :1].cpu(), plan.budget.columns)[0, 0].numpy()
    bits = base64.b64encode(np.packbits(kept).tobytes()).decode()
    return {"layer": seen.call.layer, "shape": kept.shape, "frame": plan.budget.frame, "bits": bits}


def unpack_mask(mask: dict[str, Any]) -> np.ndarray:
    rows, columns = mask["shape"]
    return np.unpackbits(np.frombuffer(base64.b64decode(mask["bits"]), np.uint8))[: rows * columns].reshape(
        rows, columns
    )
