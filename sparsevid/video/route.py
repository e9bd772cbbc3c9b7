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
from .stats import Stats

Dense = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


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
        q, k, v, mask = call[:4]
        routes = [self._route(call, sample, dense_above) for sample in call.samples] or ["unknown token layout"]
        reasons, reports = {route for route in routes if isinstance(route, str)}, {}
        plans = {i: route for i, route in enumerate(routes) if isinstance(route, Plan)}
        if plans:
            # Tokens before heads, as the caller will lay them out. Padded queries stay zero.
            out = q.new_zeros(q.transpose(1, 2).shape).transpose(1, 2)
        for i, plan in plans.items():
            sample = call.samples[i]
            real = (i, slice(None), slice(None if mask is None else sample.video_stop + sample.text_length))
            if report := attend_sample(plan, q[real], k[real], v[real], sample.video_start, call.scale, out[real]):
                reports[i], backend = report, plan.backend
            else:
                reasons.add("tolerance needs every block")
        for reason in reasons:
            self.stats.count_dense(reason)
        if not reports:
            return dense(q, k, v, mask), []
        for i in set(range(len(q))) - reports.keys():
            out[i] = dense(q[i, None], k[i, None], v[i, None], None if mask is None else mask[i, None])[0]
        error = torch.stack([report.error for report in reports.values()]).mean()
        self.stats.count_sparse(backend.name, statistics.fmean(report.density for report in reports.values()), error)
        return out, list(reports.values())

    def _route(self, call: Call, sample: SampleLayout, dense_above: float) -> Plan | str:
        """A plan, or the reason to run dense."""
        settings, (batch, _, tokens, _) = self.settings, call.q.shape
        if settings.sparsity == 0:
            return "sparsity 0"
        if not call.q.shape == call.k.shape == call.v.shape or sample.video_stop > tokens:
            return "unknown token layout"
        is_padding = call.mask is not None and sample.text_length >= 0 and call.mask.shape == (batch, 1, 1, tokens)
        if call.mask is not None and not is_padding:
            return "attention mask"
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
