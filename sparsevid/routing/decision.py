"""Dense or sparse: the one place that decides."""

from typing import NamedTuple

from ..masks.plan import Plan
from ..plan import backend_for, make_plan
from ..settings import Settings
from .call import Call
from .fit import layouts_of
from .padding import real_lengths, told_lengths
from .reasons import Reason

_NOISE_MARGIN = 1e-6  # keeps a level that equals the threshold, but for fp32 rounding, from counting as above it


class Route(NamedTuple):
    """For one sample."""

    way: Plan | Reason
    length: int  # of its tokens, without the padding


def decide(settings: Settings, call: Call, models_dense_above: float) -> list[Route] | Reason:
    """A route for each sample, or the reason why the call stays as the model made it."""
    if settings.sparsity == 0:
        return _all_dense(call, Reason.SPARSITY_0)
    if isinstance(layouts := layouts_of(call), Reason):
        return _all_dense(call, layouts)
    if (lengths := _lengths(call)) is None:
        return Reason.MASK
    if (backend := backend_for(settings, call.q)) is None:
        return [Route(Reason.NO_KERNEL, length) for length in lengths]

    min_tokens = backend.min_tokens if settings.min_tokens == "auto" else settings.min_tokens
    routes = []
    for sample, layout, length in zip(call.samples, layouts, lengths, strict=True):
        # Planned on dense steps too, so that a bad frame fails at once and not after the warm-up.
        way: Plan | Reason = make_plan(settings, backend, layout)
        if layout.video_tokens < min_tokens:
            way = Reason.SHORT
        elif is_warm_up(settings, sample.noise, models_dense_above):
            way = Reason.WARM_UP
        elif call.layer < settings.dense_layers:
            way = Reason.EARLY_LAYER
        routes.append(Route(way, length))
    return routes


def is_warm_up(settings: Settings, noise: float, models_dense_above: float) -> bool:
    dense_above = models_dense_above if settings.dense_above == "auto" else settings.dense_above
    return noise > dense_above + _NOISE_MARGIN


def _lengths(call: Call) -> list[int] | None:
    return told_lengths(call.samples) if call.is_padded else real_lengths(call.mask, call.samples, call.k.shape[2])


def _all_dense(call: Call, reason: Reason) -> list[Route] | Reason:
    return [Route(reason, length) for length in told_lengths(call.samples)] if call.is_padded else reason
