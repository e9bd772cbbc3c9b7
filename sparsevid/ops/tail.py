"""The tail, which stands in for the blocks that a row skips."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tail(NamedTuple):
    """The mean key and value of each run of `group` tokens, and how tokens vary around those means.

    The means are [batch, heads, runs, dim]. The covariances are fp32 [batch, heads, dim, dim]: one for all the runs.
    """

    k: Tensor
    v: Tensor
    group: int
    key_covariance: Tensor
    key_value_covariance: Tensor

    def sliced(self, *index: slice) -> "Tail":
        return Tail._make(x[index] if isinstance(x, Tensor) else x for x in self)

    def correction(self, q: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """What each query adds to the centroids' logits, [..., queries], and to their values, [..., queries, dim].

        A run whose logits have variance u draws 1 + u / 2 times its centroid's attention, to second order, and most of
        that goes to the keys that lean towards the query. The root keeps the shift within the spread of the values.
        """
        boost, direction, length = self.correction_factors(q, scale)
        return boost, direction.mul_(length[..., None].to(direction.dtype))

    def correction_factors(self, q: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """The same, with the shift as a vector and a factor for it."""
        q = q.to(estimate_dtype(q))
        variance = (q @ self.key_covariance.to(q.dtype)).mul_(q).sum(-1, dtype=torch.float32)
        gain = 1 + variance.clamp(min=0) * (scale**2 / 2)
        return gain.log(), q @ self.key_value_covariance.to(q.dtype), scale * gain.rsqrt()


def estimate_dtype(x: Tensor) -> torch.dtype:
    """For large products that need two digits and fp32's range. An accelerator's matrix units take bf16."""
    return torch.float32 if x.device.type == "cpu" or x.dtype == torch.float32 else torch.bfloat16


def saturated(out: Tensor, dtype: torch.dtype) -> Tensor:
    """`out` in `dtype`. The tail's shift can carry it a little past the largest value, and so past fp16's range."""
    limit = torch.finfo(torch.float16).max
    return (out.clamp(-limit, limit) if dtype == torch.float16 else out).to(dtype)
