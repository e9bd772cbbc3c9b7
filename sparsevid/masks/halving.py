"""Orders points so that neighbours are alike: sort along the main direction, cut in half, repeat.

Every part of a level is handled at once, for all heads, with no random numbers and no host round trip.
Directions vary smoothly with the points, so that rounding noise seldom moves a token to another block.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.sabi import block_count

MIN_SAMPLE, MAX_SAMPLE = 64, 512
POWER_STEPS, TWO_MEANS_STEPS = 2, 4
SHARPNESS = 3.0  # of the soft assignment to either side; 6 is no better, and magnifies rounding noise
DAMPING = 0.1


class _Level(NamedTuple):
    slots: Tensor  # [parts, longest]: each part's positions, its last repeated as filler
    filler: Tensor  # [parts, longest], bool
    real: Tensor  # where the positions lie in the flattened slots
    sample: Tensor | None  # [parts, sampled]: 0, 1, 2, ..., starting over in a small part; None for all


def halving_order(points: Tensor, block: int, leaf: int, direction: Callable[[Tensor], Tensor]) -> Tensor:
    """[heads, tokens] indices into `points` [heads, tokens, features]. Cuts fall on block borders,
    and inside a block go on down to `leaf` tokens.

    `direction` maps centred samples [..., count, features] to the axes to sort along, [..., 1, features].
    """
    heads, tokens, features = points.shape
    # After a fixed shuffle, a part's lowest indices are a fair sample of it, however it is sorted.
    shuffle = _shuffle(tokens, points.device)
    order, flat = (
        torch.arange(tokens, device=points.device).expand(heads, -1),
        points.index_select(1, shuffle).flatten(0, 1),
    )
    offsets = torch.arange(heads, device=points.device)[:, None, None] * tokens

    def points_at(indices: Tensor) -> Tensor:
        return flat.index_select(0, (indices + offsets).flatten()).view(*indices.shape, features)

    for level in _levels(tokens, block, min(leaf, block), points.device):
        members = order.index_select(1, level.slots.flatten()).view(heads, *level.slots.shape)
        sample = parts = points_at(members)
        if level.sample is not None:
            candidates = members.float().masked_fill(level.filler, torch.inf)
            lowest = candidates.topk(level.sample.shape[1], largest=False).values
            sample = points_at(lowest.gather(-1, level.sample.expand(heads, -1, -1)).long())
        position = direction(sample - sample.mean(-2, keepdim=True)) @ parts.mT
        # Even for NaN input the filler must sort last, or the result is no permutation.
        ranks = position[:, :, 0].nan_to_num().masked_fill(level.filler, torch.inf).argsort(stable=True)
        order = members.gather(-1, ranks).flatten(1).index_select(1, level.real)
    return shuffle[order]


def two_means_direction(sample: Tensor) -> Tensor:
    """The principal axis, bent towards the line between the two clusters that it separates."""
    farthest = torch.linalg.vector_norm(sample, dim=-1).argmax(-1)[..., None, None]
    axis = sample.gather(-2, farthest.expand(*sample.shape[:-2], 1, sample.shape[-1]))
    for _ in range(POWER_STEPS):
        axis = torch.nn.functional.normalize(axis @ sample.mT @ sample, dim=-1)
    border = torch.zeros_like(axis[..., :1])
    for _ in range(TWO_MEANS_STEPS):
        position = torch.nn.functional.normalize(axis @ sample.mT, p=1, dim=-1) * (SHARPNESS * sample.shape[-2])
        # A damped Newton step towards the median, where the cut will fall; sorting for it is slower.
        side = (position - border).tanh()
        border = border + side.mean(-1, keepdim=True) / (1 + DAMPING - side.square().mean(-1, keepdim=True))
        axis = (position - border).tanh() @ sample
    return axis


def widest_axis(sample: Tensor) -> Tensor:
    spread = sample.square().sum(-2, keepdim=True)
    return (torch.arange(spread.shape[-1], device=sample.device) == spread.argmax(-1, keepdim=True)).to(sample.dtype)


@functools.lru_cache(maxsize=8)
def _levels(tokens: int, block: int, leaf: int, device: torch.device) -> list[_Level]:
    levels, sizes = [], [tokens]
    while max(sizes) > leaf:
        levels.append(_level(sizes, device))
        sizes = [half for size in sizes for half in _halves(size, block if size > block else leaf) if half]
    return levels


def _halves(size: int, unit: int) -> tuple[int, int]:
    first = block_count(size, unit) // 2 * unit
    return first, size - first


def _level(part_sizes: list[int], device: torch.device) -> _Level:
    sizes, longest = torch.tensor(part_sizes, device="cpu")[:, None], max(part_sizes)
    starts, steps = sizes.cumsum(0) - sizes, torch.arange(longest, device="cpu")
    filler, sampled = steps >= sizes, min(max(longest // 4, MIN_SAMPLE), MAX_SAMPLE)
    slots, real = starts + steps.minimum(sizes - 1), (~filler).flatten().nonzero()[:, 0]
    sample = (steps[:sampled] % sizes).to(device) if sampled < longest or filler.any() else None
    return _Level(slots.to(device), filler.to(device), real.to(device), sample)


@functools.lru_cache(maxsize=8)
def _shuffle(tokens: int, device: torch.device) -> Tensor:
    """Multiples of the golden ratio spread every prefix evenly."""
    return (torch.arange(tokens, dtype=torch.float64, device="cpu") * (5**0.5 - 1) / 2).frac().argsort().to(device)
