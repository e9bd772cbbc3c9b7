"""int8 scores: what is taken out of queries and keys before they are rounded, and the rounding in plain PyTorch.

With q' = (q - mean_q) / balance and k' = (k - mean_k) * balance, a logit is q'·k' + mean_q·(k - mean_k) + q·mean_k.
Only the first term is rounded, with a scale for each token, so large means and outlier channels cost no digits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SAMPLE = 1024
LARGEST = 127


class Smoothing(NamedTuple):
    """fp32 [..., 1, dim]."""

    mean_q: Tensor
    mean_k: Tensor
    balance: Tensor


def smoothing_for(q: Tensor, k: Tensor) -> Smoothing:
    """From a sample of the tokens, [..., tokens, dim]."""
    (spread_q, mean_q), (spread_k, mean_k) = _spread_and_mean(q), _spread_and_mean(k)
    return Smoothing(mean_q, mean_k, (spread_q / spread_k).sqrt())


def _spread_and_mean(x: Tensor) -> tuple[Tensor, Tensor]:
    sample = x[..., :: max(1, x.shape[-2] // SAMPLE), :].float().nan_to_num(0, 0, 0)
    spread, mean = torch.std_mean(sample, -2, correction=0, keepdim=True)
    # A channel that is constant in the sample may not be elsewhere.
    return spread.add(spread.mean(-1, keepdim=True), alpha=1e-3).clamp(min=1e-12), mean


def int8_logits(q: Tensor, k: Tensor, smoothing: Smoothing) -> Tensor:
    """fp32 q @ k.mT, as an int8 kernel gives it."""
    mean_q, mean_k, balance = smoothing
    centred = k - mean_k
    return _rounded((q - mean_q) / balance) @ _rounded(centred * balance).mT + mean_q @ centred.mT + q @ mean_k.mT


def _rounded(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST
    return (x / step).round() * step
