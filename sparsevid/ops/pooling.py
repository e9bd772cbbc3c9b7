"""Sums and means over runs of neighbouring tokens, of which the last may be shorter."""

import torch
from torch import Tensor


def group_means(x: Tensor, group: int, dtype: torch.dtype | None = None) -> Tensor:
    """[..., runs, dim] from [..., tokens, dim]."""
    whole = x.shape[-2] // group
    means = x[..., : whole * group, :].unflatten(-2, (whole, group)).mean(-2, dtype=dtype)
    if whole * group == x.shape[-2]:
        return means
    return torch.cat([means, x[..., whole * group :, :].mean(-2, keepdim=True, dtype=dtype)], -2)


def as_runs(x: Tensor, group: int, dim: int) -> Tensor:
    """Axis `dim` split into [runs, group], with zeros to fill the last run."""
    if missing := -x.shape[dim] % group:
        x = torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing))
    return x.unflatten(dim, (-1, group))
