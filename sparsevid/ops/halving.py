"""Orders points so that neighbours are alike: cut them in half across their main direction, and repeat.

Every part of a level is handled at once, for all heads, with no random numbers and no host round trip.
Directions vary smoothly with the points, so that rounding noise seldom moves a token to another block.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .sabi import block_count

FEATURES = 32  # per point, at most
# csrc/workspace.h has the same constants.
MIN_SAMPLE, MAX_SAMPLE = 64, 512
TWO_MEANS_STEPS = 4
SHARPNESS = 3.0  # of the soft assignment to either side; 6 is no better, and magnifies rounding noise
DAMPING = 0.1


class _Level(NamedTuple):
    """Parts as rows of one width, padded at the end with filler that evens out where the cuts fall."""

    slots: Tensor  # [parts, width]: each part's positions, starting over as filler
    lowest: Tensor  # [parts, width]: with `highest`, the bounds that send filler to its side of the cut
    highest: Tensor
    cut: int
    sampled: int
    real: Tensor  # where the positions lie in the flattened rows after the cut


def halving_order(points: Tensor, block: int, leaf: int, direction: Callable[[Tensor], Tensor]) -> Tensor:
    """[heads, tokens] indices into `points` [heads, tokens, features]. Cuts fall on block borders,
    and inside a block go on down to `leaf` tokens.

    `direction` maps centred samples [..., count, features] to the axes to cut across, [..., 1, features].
    """
    heads, tokens, features = points.shape
    offsets = torch.arange(heads, device=points.device)[:, None] * tokens
    # Cuts keep the order of this shuffle, so a part's first members are always a fair sample of it.
    order, flat = shuffle(tokens, points.device) + offsets, points.flatten(0, 1)
    for level in _levels(tokens, block, min(leaf, block), points.device):
        members = order.index_select(1, level.slots.flatten()).view(heads, *level.slots.shape)
        parts = flat.index_select(0, members.flatten()).view(*members.shape, features)
        sample = parts[:, :, : level.sampled]
        position = (direction(sample - sample.mean(-2, keepdim=True)) @ parts.mT)[:, :, 0]
        # Even for NaN input the filler must keep to its side, or the result is no permutation.
        position = position.nan_to_num().clamp(level.lowest, level.highest)
        order = _partition(members, position, level.cut).flatten(1).index_select(1, level.real)
    return order - offsets


def _partition(members: Tensor, position: Tensor, cut: int) -> Tensor:
    """The `cut` members of lowest position, then the rest, each in the order they had. Cheaper than a sort."""
    first = torch.zeros_like(members).scatter_(-1, position.topk(cut, largest=False, sorted=False).indices, 1)
    so_far, steps = first.cumsum(-1), torch.arange(members.shape[-1], device=members.device)
    return torch.empty_like(members).scatter_(-1, torch.where(first == 1, so_far - 1, steps - so_far + cut), members)


def two_means_direction(sample: Tensor) -> Tensor:
    """The principal axis, bent towards the line between the two clusters that it separates."""
    farthest = torch.linalg.vector_norm(sample, dim=-1).argmax(-1)[..., None, None]
    axis = sample.gather(-2, farthest.expand(*sample.shape[:-2], 1, sample.shape[-1]))
    # One step of power iteration is start enough; a second lowers no error.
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
        halves = [_halves(size, block if size > block else leaf) for size in sizes]
        sizes = [half for pair in halves for half in pair if half]
        levels.append(_level(halves, device))
    return levels


def _halves(size: int, unit: int) -> tuple[int, int]:
    first = block_count(size, unit) // 2 * unit
    return first, size - first


def _level(halves: list[tuple[int, int]], device: torch.device) -> _Level:
    firsts, seconds = torch.tensor(halves, device="cpu").T[:, :, None]
    sizes, cut = firsts + seconds, int(firsts.max())
    steps = torch.arange(cut + int(seconds.max()), device="cpu")
    slots = sizes.cumsum(0) - sizes + steps % sizes
    filler_after = steps >= seconds + cut
    filler_before = (steps >= sizes) & ~filler_after
    lowest = torch.where(filler_after, torch.inf, -torch.inf)
    highest = torch.where(filler_before, -torch.inf, torch.inf)
    real = torch.where(steps < cut, steps < firsts, ~filler_after).flatten().nonzero()[:, 0]
    sampled = min(max(len(steps) // 4, MIN_SAMPLE), MAX_SAMPLE)
    return _Level(slots.to(device), lowest.to(device), highest.to(device), cut, sampled, real.to(device))


@functools.lru_cache(maxsize=8)
def shuffle(tokens: int, device: torch.device) -> Tensor:
    """Multiples of the golden ratio spread every prefix evenly."""
    return (torch.arange(tokens, dtype=torch.float64, device="cpu") * (5**0.5 - 1) / 2).frac().argsort().to(device)
