"""Times a run's own sparse and dense calls, by device events, so that no call waits for its device."""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..ops.devices import synchronized_clock


class _HostEvent:
    """Read off the clock, as a CPU's work is done when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = synchronized_clock(device)

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.seconds - self.seconds) * 1000


def mark(device: torch.device) -> Any:
    """An event at the end of the work that is queued so far."""
    if device.type not in ("cuda", "npu"):
        return _HostEvent(device)
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(module.current_stream(device))
    return event


class Timed(NamedTuple):
    shape: Hashable
    is_sparse: bool
    samples: int
    start: Any
    end: Any


@dataclass
class _Mean:
    """Of the time per sample. The first call may compile and finds cold caches, so it counts only while alone."""

    calls: int = 0
    samples: int = 0
    milliseconds: float = 0.0

    def add(self, milliseconds: float, samples: int) -> None:
        if self.calls == 1:
            self.samples, self.milliseconds = 0, 0.0
        self.calls, self.samples = self.calls + 1, self.samples + samples
        self.milliseconds += milliseconds


class Timings:
    def __init__(self) -> None:
        self._pending: deque[Timed] = deque()
        self._means: dict[tuple[Hashable, bool], _Mean] = defaultdict(_Mean)

    def add(self, timed: Timed) -> None:
        self._pending.append(timed)
        self.collect(wait=False)

    def collect(self, *, wait: bool) -> None:
        while self._pending:
            shape, is_sparse, samples, start, end = self._pending[0]
            if not end.query():
                if not wait:
                    return
                end.synchronize()
            self._means[shape, is_sparse].add(start.elapsed_time(end), samples)
            self._pending.popleft()

    def speedup(self, least_calls: int = 1) -> float | None:
        """Of the collected calls, over the shapes that ran at least so often both ways."""
        as_dense = as_sparse = 0.0
        for (shape, is_sparse), sparse in self._means.items():
            dense = self._means.get((shape, False))
            if is_sparse and dense and min(sparse.calls, dense.calls) >= least_calls:
                as_dense += dense.milliseconds / dense.samples * sparse.samples
                as_sparse += sparse.milliseconds
        return as_dense / as_sparse if as_sparse else None

    def __getstate__(self) -> dict[str, Any]:
        self.collect(wait=True)  # events cannot be copied
        return vars(self)
