"""Watches a render's attention calls: their time, their error and one of their masks."""

import base64
import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from ..attention import Report
from ..ops.devices import synchronized_clock
from ..routing.router import Observation


class Probe:
    def __init__(self) -> None:
        self.attention_seconds = self.own_seconds = 0.0
        self.mask: dict[str, Any] | None = None
        self._errors: dict[float, dict[int, list[float]]] = {}  # by noise level, then layer
        self.calls = self._layers = 0

    def __call__(self, seen: Observation) -> None:
        call, start = seen.call, synchronized_clock(seen.out.device)
        self.calls += 1
        self.attention_seconds += seen.seconds
        self._layers = max(self._layers, call.layer + 1)
        if call.samples:
            step = self._errors.setdefault(call.samples[0].noise, defaultdict(list))
            for report in seen.reports:
                step[call.layer].append(float(report.error))
        if self.mask is None and seen.reports:
            self.mask = _packed_mask(seen.reports[0], call.layer)
        self.own_seconds += synchronized_clock(seen.out.device) - start

    def layer_errors(self) -> list[list[float | None]]:
        return [
            [statistics.fmean(step[layer]) if layer in step else None for layer in range(self._layers)]
            for step in self._errors.values()
        ]


def _packed_mask(report: Report, layer: int) -> dict[str, Any]:
    kept = report.mask.cpu().numpy()
    bits = base64.b64encode(np.packbits(kept).tobytes()).decode()
    return {"layer": layer, "shape": kept.shape, "frame": report.frame, "bits": bits}


def unpack_mask(mask: dict[str, Any]) -> np.ndarray:
    rows, columns = mask["shape"]
    return np.unpackbits(np.frombuffer(base64.b64decode(mask["bits"]), np.uint8))[: rows * columns].reshape(
        rows, columns
    )
