"""Runs each attention call as it was decided, and counts it."""

import functools
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention import Report, attend_sample
from ..masks.plan import Plan
from ..ops.devices import synchronized_clock
from ..settings import Settings
from . import frame_keys
from .call import Call
from .decision import Route, decide
from .reasons import COMPARABLE, WARNINGS, Reason
from .stats import Stats
from .timings import Timed, mark

Dense = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Observation(NamedTuple):
    call: Call
    out: Tensor
    seconds: float
    reports: list[Report]  # of the samples that ran sparse


@dataclass
class Router:
    """The settings and the stats, which several transformers may share."""

    settings: Settings
    stats: Stats = field(default_factory=Stats)
    observer: Callable[[Observation], None] | None = None
    _warned_of: set[Reason] = field(default_factory=set, repr=False)

    def attend(self, call: Call, dense_above: float, dense: Dense) -> Tensor:
        """`dense` is the host's own attention, and `dense_above` its model's warm-up."""
        if self.observer is None:
            return self._attend(call, dense_above, dense)[0]
        start = synchronized_clock(call.q.device)
        out, reports = self._attend(call, dense_above, dense)
        self.observer(Observation(call, out, synchronized_clock(call.q.device) - start, reports))
        return out

    def count_dense(self, *reasons: Reason) -> None:
        self.stats.count_dense(*reasons)
        for reason in reasons:
            self.warn_once(reason)

    def warn_once(self, reason: Reason) -> None:
        if reason in WARNINGS and reason not in self._warned_of and self.settings.sparsity != 0:
            self._warned_of.add(reason)
            message = f"sparsevid: attention runs dense ({reason.value}). {WARNINGS[reason]}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _attend(self, call: Call, dense_above: float, dense: Dense) -> tuple[Tensor, list[Report]]:
        if call.frame_keys:
            dense = functools.partial(frame_keys.attend_densely, dense, call.samples[0].layout.videos[0].frame_tokens)
        routes = decide(self.settings, call, dense_above)
        if isinstance(routes, Reason):
            return self._whole_batch_dense(call, {routes}, dense), []
        reasons = [route.way for route in routes if isinstance(route.way, Reason)]
        if call.mask is None and not call.is_padded and len(reasons) == len(routes):
            return self._whole_batch_dense(call, set(reasons), dense), []
        return self._sample_by_sample(call, routes, dense)

    def _whole_batch_dense(self, call: Call, reasons: set[Reason], dense: Dense) -> Tensor:
        self.count_dense(*reasons)
        return self._dense(call, call.q, call.k, call.v, call.mask, dense, timed=reasons <= COMPARABLE)

    def _sample_by_sample(self, call: Call, routes: list[Route], dense: Dense) -> tuple[Tensor, list[Report]]:
        """Each without its padding: a mask rules out the fast dense kernels, and Ascend squares it."""
        out = call.q.new_empty(call.q.transpose(1, 2).shape).transpose(1, 2)  # tokens before heads, as models want
        reasons, reports = set(), []
        for sample, (way, length) in enumerate(routes):
            queries = length - (call.k.shape[2] - call.q.shape[2])
            out[sample, :, queries:] = 0
            q, real_out = (x[sample, :, :queries] for x in (call.q, out))
            k, v = (x[sample, :, :length] for x in (call.k, call.v))
            if isinstance(way, Plan) and (report := self._sparse(call, way, q, k, v, real_out)):
                reports.append(report)
                backend = way.backend
                continue
            reason = way if isinstance(way, Reason) else Reason.TOLERANCE
            reasons.add(reason)
            real_out.copy_(self._dense(call, q[None], k[None], v[None], None, dense, timed=reason in COMPARABLE)[0])

        self.count_dense(*reasons)
        if reports:
            density = statistics.fmean(report.density for report in reports)
            self.stats.count_sparse(backend.label, density, torch.stack([report.error for report in reports]).mean())
        return out, reports

    def _sparse(self, call: Call, plan: Plan, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Report | None:
        start = mark(q.device)
        if len(k) < len(q):  # each query head orders the keys in its own way
            k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
        attend = frame_keys.attend_sparsely if call.frame_keys else attend_sample
        if report := attend(plan, q, k, v, call.scale, out):
            self.stats.count_time(Timed(_shape_of(call), True, 1, start, mark(q.device)))
        return report

    def _dense(
        self, call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dense: Dense, *, timed: bool
    ) -> Tensor:
        start = mark(q.device) if timed else None
        out = dense(q, k, v, mask)
        if timed:
            self.stats.count_time(Timed(_shape_of(call), False, len(q), start, mark(q.device)))
        return out


def _shape_of(call: Call) -> tuple[object, ...]:
    return call.q.device, call.q.dtype, *call.q.shape[1:]
