"""Decides, for one attention call, which samples run sparse, and runs them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..attention import attend_sample
from ..devices import synchronized_clock
from ..plan import Plan, backend_for, make_plan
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
    masks: dict[int, tuple[Plan, Tensor]]  # the plan and `sabi` of each sample that ran sparse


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
        out, masks = self._attend(call, dense_above, dense)
        self.observer(Observation(call, out, synchronized_clock(call.q.device) - start, masks))
        return out

    def _attend(self, call: Call, dense_above: float, dense: Dense) -> tuple[Tensor, dict[int, tuple[Plan, Tensor]]]:
        q, k, v, mask = call[:4]
        routes = [self._route(call, sample, dense_above) for sample in call.samples] or ["unknown token layout"]
        for reason in {route for route in routes if isinstance(route, str)}:
            self.stats.count_dense(reason)
        plans = [route for route in routes if isinstance(route, Plan)]
        if not plans:
            return dense(q, k, v, mask), {}
        # Tokens before heads, as the caller will lay them out. Padded queries stay zero.
        out, masks = q.new_zeros(q.transpose(1, 2).shape).transpose(1, 2), {}
        for i, (sample, route) in enumerate(zip(call.samples, routes, strict=True)):
            if isinstance(route, str):
                out[i] = dense(q[i, None], k[i, None], v[i, None], None if mask is None else mask[i, None])[0]
                continue
            real = (i, slice(None), slice(None if mask is None else sample.video_stop + sample.text_length))
            masks[i] = route, attend_sample(route, q[real], k[real], v[real], sample.video_start, call.scale, out[real])
        self.stats.count_sparse(plans[0].backend.name, sum(plan.budget.density for plan in plans) / len(plans))
        return out, masks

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
