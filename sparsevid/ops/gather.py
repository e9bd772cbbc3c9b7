"""Moves each head's tokens into an order of its own, and back."""

import torch
from torch import Tensor

MAX_COPY = 3 * 2**25  # elements of one tensor, at a time


def head_groups(x: Tensor) -> list[slice]:
    """As many heads of [heads, tokens, dim] at a time as keep a copy small."""
    step = max(1, MAX_COPY // max(x.shape[1] * x.shape[2], 1))
    return [slice(first, first + step) for first in range(0, len(x), step)]


def take(x: Tensor, indices: Tensor) -> Tensor:
    """[heads, count, dim]: the tokens `indices` [heads, count] of `x` [heads, tokens, dim]."""
    heads, tokens, dim = x.shape
    if x.stride(2) != 1 or x.stride(0) % dim or x.stride(1) % dim:
        x = x.clone(memory_format=torch.contiguous_format)
    # Whole rows copy faster than indexed elements. Seen as the rows of its storage, a slice needs no copy first.
    per_head, per_token = x.stride(0) // dim, x.stride(1) // dim
    rows = x.as_strided(((heads - 1) * per_head + (tokens - 1) * per_token + 1, dim), (dim, 1))
    chosen = torch.add(torch.arange(heads, device=x.device)[:, None] * per_head, indices, alpha=per_token)
    return rows.index_select(0, chosen.flatten()).view(heads, -1, dim)


def put_back(x: Tensor, indices: Tensor, target: Tensor) -> None:
    """The inverse of `take`, written into `target`."""
    # Indices of unequal shape would send this to Ascend's slow scalar cores.
    target[torch.arange(len(x), device=x.device)[:, None].expand_as(indices), indices] = x


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
