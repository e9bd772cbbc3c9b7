"""What a processor has done so far."""

import threading
from collections import Counter
from dataclasses import dataclass, field

_LOCK = threading.Lock()


@dataclass
class Stats:
    """Counts of video self-attention calls. Nothing reads them back, so they never affect a result."""

    backend: str | None = None
    sparse_calls: int = 0
    dense_reasons: Counter[str] = field(default_factory=Counter)
    density: float = 1.0  # the mean share of video-by-video blocks that the sparse calls computed exactly

    @property
    def dense_calls(self) -> int:
        return self.dense_reasons.total()

    def count_sparse(self, backend: str, density: float) -> None:
        with _LOCK:
            self.backend, self.sparse_calls = backend, self.sparse_calls + 1
            self.density += (density - self.density) / self.sparse_calls

    def count_dense(self, reason: str) -> None:
        with _LOCK:
            self.dense_reasons[reason] += 1

    def reset(self) -> None:
        with _LOCK:
            vars(self).update(vars(Stats()))

    def __str__(self) -> str:
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.dense_reasons.most_common())
        dense = f"{self.dense_calls} dense" + (f" ({reasons})" if reasons else "")
        if not self.sparse_calls:
            return f"no sparse calls, {dense}"
        return f"back end {self.backend}, density {self.density:.2f} in {self.sparse_calls} sparse calls, {dense}"
