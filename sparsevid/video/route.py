"""Decides, for one attention call, which samples run sparse, and runs them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention import Report, attend_sample
from ..devices import synchronized_clock
from ..masks.plan import Plan
from ..plan import backend_for, make_plan
from ..settings import Settings
from .layout import SampleLayout
from .padding import real_lengths
from .stats import Stats
from .timings import Timed, mark

Dense = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

# A call that runs dense for one of these shows what a sparse call of its shape saves.
_COMPARABLE = {"warm-up", "early layer", "tolerance needs every block"}


class Call(NamedTuple):
    """One layer's attention. Tensors are [batch, heads, tokens, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    layer: int
    samples: list[SampleLayout]  # empty if they are unknown


class Observation(NamedTuple):
    call: Call
    out: Tensor
    seconds: float
    reports: list[Report]  # of the samples that ran sparse


@dataclass
class Router:
    """All that the transformers under one processor share."""

    settings: Settings
    stats: Stats = field(default_factory=Stats)
    observer: Callable[[Observation], None] | None = None

    def attend(self, call: Call, dense_above: float, dense: Dense) -> Tensor:
        if self.observer is None:
            return self._attend(call, dense_above, dense)[0]
        start = synchronized_clock(call.q.device)
        out, reports = self._attend(call, dense_above, dense)
        self.observer(Observation(call, out, synchronized_clock(call.q.device) - start, reports))
        return out

    def _attend(self, call: Call, dense_above: float, dense: Dense) -> tuple[Tensor, list[Report]]:
        lengths = self._real_lengths(call)
        routes = [self._route(call, sample, lengths is not None, dense_above) for sample in call.samples]
        if lengths is None or (call.mask is None and not any(isinstance(route, Plan) for route in routes)):
            reasons = {route for route in routes if isinstance(route, str)} or {"unknown token layout"}
            self.stats.count_dense(*reasons)
            return self._dense(call, slice(None), None, reasons <= _COMPARABLE, dense), []

        # Tokens before heads, as the caller will lay them out.
        out = call.q.new_empty(call.q.transpose(1, 2).shape).transpose(1, 2)
        reasons, reports = set(), []
        for i, (route, length) in enumerate(zip(routes, lengths, strict=True)):
            out[i, :, length:] = 0
            if isinstance(route, Plan) and (report := self._sparse(call, i, length, route, out)):
                reports.append(report)
                backend = route.backend
            else:
                reasons.add(reason := route if isinstance(route, str) else "tolerance needs every block")
                out[i, :, :length] = self._dense(call, slice(i, i + 1), length, reason in _COMPARABLE, dense)[0]
        self.stats.count_dense(*reasons)
        if reports:
            error = torch.stack([report.error for report in reports]).mean()
            self.stats.count_sparse(backend.label, statistics.fmean(report.density for report in reports), error)
        return out, reports

    def _real_lengths(self, call: Call) -> list[int] | None:
        """Of each sample without its padding; None if the call must stay as the model made it."""
        if self.settings.sparsity == 0 or not _layout_fits(call):
            return None
        return real_lengths(call.mask, call.samples, call.q.shape[2])

    def _sparse(self, call: Call, i: int, length: int, plan: Plan, out: Tensor) -> Report | None:
        q, k, v, out = (x[i, :, :length] for x in (call.q, call.k, call.v, out))
        start = mark(q.device)
        if report := attend_sample(plan, q, k, v, call.samples[i].video_start, call.scale, out):
            self.stats.count_time(Timed(_shape_of(call), True, 1, start, mark(q.device)))
        return report

    def _dense(self, call: Call, samples: slice, length: int | None, timed: bool, dense: Dense) -> Tensor:
        """Given a `length`, the padding is sliced off: a mask rules out the fast kernels, and Ascend squares it."""
        q, k, v = (x[samples, :, :length] for x in call[:3])
        start = mark(q.device) if timed else None
        out = dense(q, k, v, call.mask if length is None else None)
        if timed:
            self.stats.count_time(Timed(_shape_of(call), False, len(q), start, mark(q.device)))
        return out

    def _route(self, call: Call, sample: SampleLayout, only_padded: bool, dense_above: float) -> Plan | str:
        """A plan, or the reason to run dense."""
        settings = self.settings
        if settings.sparsity == 0:
            return "sparsity 0"
        if not only_padded:
            return "attention mask" if _layout_fits(call) else "unknown token layout"
        if (backend := backend_for(settings, call.q)) is None:
            return "no kernel"
        # Planned on dense steps too, so that a bad frame fails at once and not after the warm-up.
        plan = make_plan(settings, backend, sample.grid, (sample.leading_given, sample.trailing_given))
        min_tokens = backend.min_tokens if settings.min_tokens == "auto" else settings.min_tokens
        if sample.video_stop - sample.video_start < min_tokens:
            return "short sequence"
        # The margin keeps a level that equals the threshold, but for fp32 rounding, from counting as above it.
        if sample.noise > (dense_above if settings.dense_above == "auto" else settings.dense_above) + 1e-6:
            return "warm-up"
        return "early layer" if call.layer < settings.dense_layers else plan


def _layout_fits(call: Call) -> bool:
    ends = [sample.video_stop for sample in call.samples]
    return call.q.shape == call.k.shape == call.v.shape and bool(ends) and max(ends) <= call.q.shape[2]


def _shape_of(call: Call) -> tuple[object, ...]:
    return call.q.device, call.q.dtype, *call.q.shape[1:]
