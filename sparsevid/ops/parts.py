"""Where the halving order cuts. That depends on the sizes alone, so every implementation shares it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .sabi import block_count

MIN_SAMPLE, MAX_SAMPLE = 64, 512  # csrc/workspace.h has room for as many


class Span(NamedTuple):
    """Tokens that are ordered among themselves. Cuts fall on block borders, and inside a block on leaf borders."""

    start: int
    stop: int
    block: int
    leaf: int


class Part(NamedTuple):
    """A stretch of the order, to be cut after its `cut` lowest members."""

    start: int
    size: int
    cut: int
    sampled: int  # how many of its first members decide its axis


def parts_by_level(spans: tuple[Span, ...]) -> list[list[Part]]:
    levels = []
    while spans := tuple(span for span in spans if span.stop - span.start > span.leaf):
        parts, halves = [], []
        sampled = min(max(*((span.stop - span.start) // 4 for span in spans), MIN_SAMPLE), MAX_SAMPLE)
        for span in spans:
            size = span.stop - span.start
            unit = span.block if size > span.block else span.leaf
            cut = block_count(size, unit) // 2 * unit
            parts.append(Part(span.start, size, cut, min(size, sampled)))
            halves += [span._replace(stop=span.start + cut), span._replace(start=span.start + cut)]
        levels.append(parts)
        spans = tuple(halves)
    return levels


@functools.lru_cache(maxsize=8)
def shuffled(tokens: int, spans: tuple[Span, ...], device: torch.device) -> Tensor:
    """int32 [tokens]: the order to start from. Cuts keep it, so a part's first members are always a fair sample."""
    order = torch.arange(tokens, dtype=torch.int32, device="cpu")
    for start, stop, _, _ in spans:
        # Multiples of the golden ratio spread every prefix evenly.
        multiples = torch.arange(stop - start, dtype=torch.float64, device="cpu") * (5**0.5 - 1) / 2
        order[start:stop] = start + multiples.frac().argsort()
    return order.to(device)
