"""Dense or sparse: the one place that decides."""

import math
from typing import NamedTuple

from ..masks.plan import Plan
from ..plan import backend_for, make_plan
from ..settings import Settings
from .call import Call
from .padding import real_lengths
from .reasons import Reason

_NOISE_MARGIN = 1e-6  # keeps a level that equals the threshold, but for fp32 rounding, from counting as above it


class Route(NamedTuple):
    """For one sample."""

    way: Plan | Reason
    length: int  # of its tokens, without the padding


def decide(settings: Settings, call: Call, models_dense_above: float) -> list[Route] | Reason:
    """A route for each sample, or the reason why the call stays as the model made it."""
    if settings.sparsity == 0:
        return Reason.SPARSITY_0
    if not _layout_fits(call):
        return Reason.UNKNOWN_LAYOUT
    if (lengths := real_lengths(call.mask, call.samples, call.q.shape[2])) is None:
        return Reason.MASK
    if (backend := backend_for(settings, call.q)) is None:
        return [Route(Reason.NO_KERNEL, length) for length in lengths]

    min_tokens = backend.min_tokens if settings.min_tokens == "auto" else settings.min_tokens
    routes = []
    for sample, length in zip(call.samples, lengths, strict=True):
        # Planned on dense steps too, so that a bad frame fails at once and not after the warm-up.
        way: Plan | Reason = make_plan(settings, backend, sample.grid, (sample.leading_given, sample.trailing_given))
        if math.prod(sample.grid) < min_tokens:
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


def _layout_fits(call: Call) -> bool:
    ends = [sample.video_stop for sample in call.samples]
    return call.q.shape == call.k.shape == call.v.shape and bool(ends) and max(ends) <= call.q.shape[2]
