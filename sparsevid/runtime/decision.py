"""Dense or sparse, and at which tolerance: the one place that decides, and every reason that it can give."""

import enum
from dataclasses import replace
from typing import NamedTuple

from ..masks.layout import Layout
from ..ops.costs import assumed_density, paying_tokens
from ..plan import Plan, backend_for, make_plan
from ..settings import Settings
from .calls import Call, Sample, real_lengths, told_lengths

LONGER_THAN_TEXT = 4096  # tokens

AT_PURE_NOISE = 0.1  # of the tolerance
_NOISE_MARGIN = 1e-6  # keeps a level that equals the threshold, but for fp32 rounding, from counting as above it

WARM_UP_LEVEL = 0.95  # the first tenth to three tenths of the steps, at flow shifts from 3 to 7


class Reason(enum.Enum):
    """The values are the keys of `Stats.dense_reasons`."""

    SPARSITY_0 = "sparsity 0"
    WARM_UP = "warm-up"
    LAST_STEPS = "last steps"
    EARLY_LAYER = "early layer"
    TOLERANCE = "tolerance needs every block"
    SHORT = "short sequence"
    SLOWER = "the dense kernel is faster"
    MASK = "attention mask"
    NO_KERNEL = "no kernel"
    UNKNOWN_LAYOUT = "unknown token layout"
    NOT_VIDEO = "not the video's self-attention"
    # The host cannot hand these calls over at all.
    GRADIENTS = "gradients needed"
    OWN_SPARSITY = "the model's own sparsity"
    OUTSIDE_FORWARD = "called outside transformer(...)"
    NO_SDPA = "no plain SDPA call"


# A call that runs dense for one of these shows what a sparse call of its shape saves.
COMPARABLE = frozenset({Reason.WARM_UP, Reason.LAST_STEPS, Reason.EARLY_LAYER, Reason.TOLERANCE})
# These may share a run with sparse calls, and so count towards the time of all attention.
UNCHANGED = frozenset({Reason.SHORT, Reason.SLOWER, Reason.MASK, Reason.UNKNOWN_LAYOUT})

# For the reasons that the user did not ask for. The registry of back ends tells of a missing kernel itself.
WARNINGS = {
    Reason.TOLERANCE: "This model's attention is too diffuse for the tolerance: try a higher one, or a sparsity.",
    Reason.SHORT: "The video has fewer tokens than min_tokens, from which sparse attention pays.",
    Reason.SLOWER: "By count, no length pays at this aim. Raise it, or set min_tokens=0 to run sparse all the same.",
    Reason.MASK: "The model passes a mask that is more than text padding, which the kernels cannot obey.",
    Reason.UNKNOWN_LAYOUT: (
        "The tokens do not match this forward's layout. For a diffusers transformer, give its inputs by name; "
        "for a SparseAttention, call begin with the sizes in tokens."
    ),
    Reason.GRADIENTS: "The kernels have no backward pass; for inference, use torch.no_grad().",
    Reason.OWN_SPARSITY: "Turn the model's sparse attention off to use sparsevid's.",
    Reason.OUTSIDE_FORWARD: "Call the transformer itself, and not its forward method or one of its blocks.",
    Reason.NO_SDPA: "The attention processor calls neither SDPA nor diffusers' dispatcher in a way that can be served.",
}


class Route(NamedTuple):
    """For one sample."""

    way: Plan | Reason
    length: int  # of its tokens, without the padding


def decide(settings: Settings, call: Call, warm_up: float) -> list[Route] | Reason:
    """A route for each sample, or the reason why the call stays as the model made it."""
    if settings.sparsity == 0:
        return _all_dense(call, Reason.SPARSITY_0)
    if isinstance(layouts := layouts_of(call), Reason):
        return _all_dense(call, layouts)
    if (lengths := _lengths(call)) is None:
        return Reason.MASK
    if (backend := backend_for(settings, call.q)) is None:
        return [Route(Reason.NO_KERNEL, length) for length in lengths]

    routes = []
    for sample, layout, length in zip(call.samples, layouts, lengths, strict=True):
        # Planned on dense steps too, so that a bad frame fails at once and not after the warm-up.
        plan = replace(make_plan(settings, backend, layout), tolerance=tolerance_at(settings, sample.noise, warm_up))
        reason = _why_no_gain(settings, plan, call) or dense_by_rule(settings, sample.noise, call.layer, warm_up)
        if reason is None and settings.min_tokens == "auto" and plan.tolerance and plan.backend.cost:
            size = call.q.shape[1], layout.video_tokens, call.q.shape[3], call.dense_kernel
            # A tolerance that the warm-up has tightened may not pay, where the whole one does.
            reason = (
                None if assumed_density(plan.tolerance) < plan.backend.cost.paying_density(*size) else Reason.WARM_UP
            )
            plan = replace(plan, max_density=plan.backend.cost.paying_density(*size, chosen=True))
        routes.append(Route(reason or plan, length))
    return routes


def _why_no_gain(settings: Settings, plan: Plan, call: Call) -> Reason | None:
    least = _least_tokens(settings, plan, call)
    return Reason.SLOWER if least is None else Reason.SHORT if plan.layout.video_tokens < least else None


def _least_tokens(settings: Settings, plan: Plan, call: Call) -> int | None:
    """None if no length pays."""
    if settings.min_tokens != "auto":
        return settings.min_tokens
    if (cost := plan.backend.cost) is None:
        return plan.backend.min_tokens
    density = assumed_density(settings.tolerance) if settings.tolerance else plan.budget.density
    return paying_tokens(cost, density, call.q.shape[1], call.q.shape[3], call.dense_kernel, plan.backend.min_tokens)


def how_short(settings: Settings, call: Call) -> str:
    """Of a call that was found too short."""
    layouts, backend = layouts_of(call), backend_for(settings, call.q)
    assert backend is not None
    assert not isinstance(layouts, Reason)
    plan = make_plan(settings, backend, min(layouts, key=lambda layout: layout.video_tokens))
    return f" It has {plan.layout.video_tokens}, and the limit here is {_least_tokens(settings, plan, call)}."


def _lengths(call: Call) -> list[int] | None:
    return told_lengths(call.samples) if call.is_padded else real_lengths(call.mask, call.samples, call.k.shape[2])


def _all_dense(call: Call, reason: Reason) -> list[Route] | Reason:
    return [Route(reason, length) for length in told_lengths(call.samples)] if call.is_padded else reason


def layouts_of(call: Call) -> list[Layout] | Reason:
    """Each sample's, with no open segment."""
    (batch, heads, queries, dim), (_, key_heads, keys, _) = call.q.shape, call.k.shape
    if not call.samples or not call.k.shape == call.v.shape == (batch, key_heads, keys, dim) or heads % key_heads:
        return Reason.UNKNOWN_LAYOUT
    is_padded = call.is_padded or call.mask is not None
    if layouts := fitted_layouts(call.samples, queries, keys - call.frame_keys, is_padded=is_padded):
        return layouts
    # Cross-attention and text refiners are no cause for a warning. A long self-attention is.
    is_long = keys >= min(LONGER_THAN_TEXT, call.samples[0].layout.video_tokens)
    return Reason.UNKNOWN_LAYOUT if is_long and queries == keys else Reason.NOT_VIDEO


def fitted_layouts(samples: list[Sample], queries: int, keys: int, *, is_padded: bool) -> list[Layout] | None:
    """None unless all fit. A layout may count the padding, or leave it out."""
    layouts = []
    for sample in samples:
        real = min(sample.length, keys) if is_padded and sample.length is not None else keys
        if (layout := sample.layout.closed(real) or sample.layout.closed(keys)) is None:
            return None
        spans = layout.video_spans()
        if not 0 <= keys - queries <= spans[0].start or spans[-1].stop > real:
            return None
        layouts.append(layout)
    return layouts


def dense_by_rule(settings: Settings, noise: float, layer: int, warm_up: float) -> Reason | None:
    is_early = is_warm_up(settings, noise, warm_up)
    if is_early and not _tightens(settings):
        return Reason.WARM_UP
    if noise < settings.dense_below - _NOISE_MARGIN:
        return Reason.LAST_STEPS
    if settings.dense_layers == "auto":
        # Under a tolerance, a few dense calls are kept for the stats to compare with.
        return Reason.EARLY_LAYER if layer == 0 and (is_early or settings.tolerance is None) else None
    return Reason.EARLY_LAYER if layer < settings.dense_layers else None


def tolerance_at(settings: Settings, noise: float, warm_up: float) -> float | None:
    """Through the warm-up it rises as the noise falls, since the first steps decide what the video shows."""
    if settings.tolerance is None or not (_tightens(settings) and is_warm_up(settings, noise, warm_up)):
        return settings.tolerance
    done = (1 - min(noise, 1)) / (1 - warm_up) if warm_up < 1 else 0
    return settings.tolerance * (AT_PURE_NOISE + (1 - AT_PURE_NOISE) * done)


def is_warm_up(settings: Settings, noise: float, warm_up: float) -> bool:
    return noise > (warm_up if isinstance(settings.dense_above, str) else settings.dense_above) + _NOISE_MARGIN


def _tightens(settings: Settings) -> bool:
    return settings.tolerance is not None and settings.dense_above == "auto"
