"""Writes `sabi` from block scores: the frame, then the best blocks up to the budget."""

import torch
from torch import Tensor

from ..ops.checks import are_counts
from ..ops.sabi import MAX_COLUMNS, PADDING, sabi_from_entries
from .frame import Budget, Frame, plan_budget


def select_sabi(scores: Tensor, sparsity: float, frame: tuple[int, int, int, int] = (0, 0, 0, 0)) -> Tensor:
    """`sabi` for scores of shape [batch, heads, rows, columns]. The (L, R, T, B) frame counts inside the budget."""
    if scores.ndim != 4 or 0 in scores.shape[2:] or scores.shape[3] > MAX_COLUMNS:
        raise ValueError(
            f"scores must be [batch, heads, rows, columns] with 1 to {MAX_COLUMNS} columns, not {tuple(scores.shape)}"
        )
    check_sparsity(sparsity)
    if not are_counts(frame, 4):
        raise ValueError(f"frame must be four block counts (L, R, T, B), not {frame!r}")
    return fill_budget(scores, plan_budget(scores.shape[2], scores.shape[3], sparsity, Frame(*frame)))


def check_sparsity(sparsity: object) -> None:
    if isinstance(sparsity, bool) or not isinstance(sparsity, int | float) or not 0 <= sparsity < 1:
        raise ValueError(f"sparsity must be a number from 0 up to, but not including, 1, not {sparsity!r}")


def fill_budget(scores: Tensor, budget: Budget) -> Tensor:
    """Ascending rows, padded to the full width."""
    rows, columns, (left, right, top, bottom), free = budget
    best = scores[:, :, top : rows - bottom, left : columns - right].topk(free, sorted=False).indices
    entries = torch.arange(columns, dtype=torch.int32, device=scores.device).expand(scores.shape).contiguous()
    open_rows = entries[:, :, top : rows - bottom]
    # Floats, because Ascend sorts integers on its slow scalar cores.
    open_rows[..., left : left + free] = (best + left).float().sort().values.int()
    open_rows[..., left + free : left + free + right] = torch.arange(columns - right, columns, device=scores.device)
    open_rows[..., left + free + right :] = PADDING
    return sabi_from_entries(entries)
