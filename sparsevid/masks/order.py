"""Permutations of the video tokens that put similar ones in the same block."""

import functools

import torch
from torch import Tensor

from ..ops.halving import halving_order, widest_axis
from ..ops.parts import Span
from ..ops.problem import Orders
from .features import content_features
from .layout import Video
from .moments import Moments
from .plan import Plan

ORDERS = ("content", "tiles", "raster")


def order_tokens(plan: Plan, q: Tensor, k: Tensor, moments: Moments) -> Orders:
    """For tokens of [heads, tokens, dim]. The frame's blocks keep the tokens that they have in raster order."""
    (heads, tokens, _), (block_q, block_kv), (rows, columns, frame, _) = q.shape, plan.block_shape, plan.budget
    q_span = Span(min(frame.top * block_q, tokens), min((rows - frame.bottom) * block_q, tokens), block_q, block_q)
    k_start, k_stop = min(frame.left * block_kv, tokens), min((columns - frame.right) * block_kv, tokens)
    # Keys follow the queries in one list, so that both are cut by the same launches.
    spans = q_span, Span(tokens + k_start, tokens + k_stop, block_kv, plan.run)
    if plan.order == "content":
        stages = plan.backend.stages
        both = stages.content_order(content_features(stages, q, k, moments), spans)
    else:
        both = _tile_order(plan.layout.videos, spans if plan.order == "tiles" else (), q.device).expand(heads, -1)
    return Orders(both[:, :tokens], both[:, tokens:] - tokens)


@functools.lru_cache(maxsize=8)
def _tile_order(videos: tuple[Video, ...], spans: tuple[Span, ...], device: torch.device) -> Tensor:
    """Halving the tokens' coordinates gives near-cubic tiles on any grid. Several videos lie on each other."""
    axes = ([torch.arange(size, dtype=torch.float32, device="cpu") for size in video.grid] for video in videos)
    coordinates = torch.cat([torch.cartesian_prod(*each) for each in axes]).repeat(1, 2, 1)
    return halving_order(coordinates, spans, widest_axis).to(device)
