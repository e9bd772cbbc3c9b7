"""Joins attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over all the parts' keys at once.

    Args:
        outs: Each part's output, [..., dim].
        lses: Each part's log-sum-exp, [...]. At -inf a part has no keys, and its output is ignored whatever it holds.

    Returns:
        The output in the parts' dtype, and the log-sum-exp in fp32.
    """
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(f"need one lse for each of at least one output, not {len(lses)} for {len(outs)}")
    for out, lse in zip(outs, lses, strict=True):
        if out.shape != outs[0].shape or lse.shape != out.shape[:-1]:
            raise ValueError(
                f"each part must be {tuple(outs[0].shape)} with an lse of {tuple(outs[0].shape[:-1])}, "
                f"not {tuple(out.shape)} with {tuple(lse.shape)}"
            )
    stacked = torch.stack(list(lses)).float()
    merged = torch.zeros_like(outs[0], dtype=torch.float32)
    for out, lse, share in zip(outs, stacked, stacked.softmax(0), strict=True):
        merged += (out * share[..., None]).masked_fill_(lse[..., None] == -torch.inf, 0)
    return merged.to(outs[0].dtype), stacked.logsumexp(0)


def merge_into(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Adds a part to `out` and `lse` in place, with no wider copy. Both outputs must be finite."""
    out.lerp_(part, (part_lse - lse).sigmoid().nan_to_num()[..., None].to(out.dtype))  # NaN if neither has keys
    lse.copy_(torch.logaddexp(lse, part_lse))
