"""Attention to the whole video, where each of its last frames also has a frame of keys that it alone sees.

Those keys follow the video's, and nothing else does. Tensors are [..., heads, tokens, dim].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..attention import Report, attend_sample
from ..masks.plan import Plan
from ..ops.merge import merge_into
from ..ops.problem import Problem
from ..ops.sabi import block_count, sabi_from_mask


def attend_sparsely(plan: Plan, q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor) -> Report | None:
    """As `attend_sample`. The frames' own keys are exact, and the error is measured without them."""
    tokens, per_frame = q.shape[1], plan.layout.videos[0].frame_tokens
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    if (report := attend_sample(plan, q, k[:, :tokens], v[:, :tokens], scale, out, lse)) is None:
        return None
    blocks = (block_count(per_frame, block) for block in plan.block_shape)
    sabi = sabi_from_mask(torch.ones(1, len(q), *blocks, dtype=torch.bool, device=q.device))
    for rows, own in _frames(tokens, k.shape[1], per_frame):
        problem = Problem(q[None, :, rows], k[None, :, own], v[None, :, own], sabi, plan.block_shape, scale)
        part, part_lse = plan.backend.attend(problem)
        merge_into(out[:, rows], lse[:, rows], part[0], part_lse[0])
    return report


def attend_densely(
    dense: Callable[..., Tensor], per_frame: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """A frame at a time, with its own keys in the slot after the video's, so that no call needs a mask."""
    tokens = q.shape[2]
    plain = 2 * tokens - k.shape[2]
    outs = [dense(q[:, :, :plain], k[:, :, :tokens], v[:, :, :tokens], None)]
    slotted_k, slotted_v = (x[:, :, : tokens + per_frame].clone() for x in (k, v))
    for rows, own in _frames(tokens, k.shape[2], per_frame):
        slotted_k[:, :, tokens:], slotted_v[:, :, tokens:] = k[:, :, own], v[:, :, own]
        outs.append(dense(q[:, :, rows], slotted_k, slotted_v, None))
    return torch.cat(outs, 2)


def _frames(tokens: int, keys: int, per_frame: int) -> list[tuple[slice, slice]]:
    """Each such frame's queries, and its own keys."""
    starts, distance = range(tokens, keys, per_frame), keys - tokens
    return [(slice(at - distance, at - distance + per_frame), slice(at, at + per_frame)) for at in starts]
