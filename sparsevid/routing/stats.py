"""What a processor has done so far."""

import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .reasons import Reason
from .timings import Timed, Timings

CALLS_BEFORE_WARNING = 4  # of either kind

_LOCK = threading.Lock()


@dataclass
class Stats:
    """Counts of video self-attention calls. Nothing reads them back, so they never affect a result."""

    backend: str | None = None
    sparse_calls: int = 0
    dense_reasons: Counter[str] = field(default_factory=Counter)
    density: float = 1.0  # the mean share of video-by-video blocks that the sparse calls computed exactly
    # Summed where they were measured, so that no call waits for its device.
    _error_sums: dict[torch.device, Tensor] = field(default_factory=dict, repr=False, compare=False)
    _timings: Timings = field(default_factory=Timings, repr=False, compare=False)
    _has_warned: bool = field(default=False, repr=False, compare=False)

    @property
    def dense_calls(self) -> int:
        return self.dense_reasons.total()

    @property
    def error(self) -> float | None:
        """The relative error of the sparse calls' output, as a mean over the calls. Reading it waits for the device."""
        with _LOCK:
            return sum(map(float, self._error_sums.values())) / self.sparse_calls if self.sparse_calls else None

    @property
    def speedup(self) -> float | None:
        """Of the sparse calls against the dense calls of the same shape; None without both. Reading it waits."""
        with _LOCK:
            self._timings.collect(wait=True)
            return self._timings.speedup()

    def count_time(self, timed: Timed) -> None:
        with _LOCK:
            self._timings.add(timed)
            speedup = None if self._has_warned else self._timings.speedup(CALLS_BEFORE_WARNING)
            if speedup is None or speedup >= 1:
                return
            self._has_warned = True
        warnings.warn(
            f"sparsevid: sparse attention is slower than dense here ({speedup:.2f}x). Try a higher sparsity or "
            "tolerance, or a larger video; `sparsevid bench attention` shows what pays. Sparsity 0 runs dense.",
            RuntimeWarning,
            stacklevel=1,
        )

    def count_sparse(self, backend: str, density: float, error: Tensor) -> None:
        with _LOCK:
            self._error_sums[error.device] = error + self._error_sums.get(error.device, 0)
            self.backend, self.sparse_calls = backend, self.sparse_calls + 1
            self.density += (density - self.density) / self.sparse_calls

    def count_dense(self, *reasons: Reason) -> None:
        with _LOCK:
            self.dense_reasons.update(reason.value for reason in reasons)

    def reset(self) -> None:
        with _LOCK:
            vars(self).update(vars(Stats(_has_warned=self._has_warned)))

    def __str__(self) -> str:
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.dense_reasons.most_common())
        dense = f"{self.dense_calls} dense" + (f" ({reasons})" if reasons else "")
        if not self.sparse_calls:
            return f"no sparse calls, {dense}"
        sparse = f"density {self.density:.2f} and error {self.error:.2g} in {self.sparse_calls} sparse calls"
        speed = "" if (speedup := self.speedup) is None else f" at {speedup:.2f}x the dense speed"
        return f"back end {self.backend}, {sparse}{speed}, {dense}"
