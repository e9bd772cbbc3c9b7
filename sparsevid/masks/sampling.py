"""Samples of tokens. They are the same on every call, and leave torch's generators alone."""

import functools

import torch
from torch import Tensor

SAMPLE = 1024
OUTLIER_LENGTH = 3.0  # times the mean


@functools.lru_cache(maxsize=64)
def spread_indices(length: int, count: int, device: torch.device, seed: int = 0) -> Tensor:
    """One index from each of `count` equal stretches of `length`, or all of them if there are fewer."""
    count = min(count, length)
    borders = torch.arange(count + 1, device="cpu") * length // count
    # Any regular rule would fall in step with the rows of some picture.
    places = torch.rand(count, generator=torch.Generator("cpu").manual_seed(seed), dtype=torch.float64, device="cpu")
    return (borders[:-1] + (places * borders.diff()).long()).to(device)


@functools.lru_cache(maxsize=16)
def random_signs(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """fp32 ±1."""
    bits = torch.randint(2, shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return (2 * bits - 1).float().to(device)


def typical_sample(x: Tensor) -> Tensor:
    """fp32 [heads, up to SAMPLE, dim], with outliers drawn in, so that no one token decides a covariance."""
    sample = x.index_select(1, spread_indices(x.shape[1], SAMPLE, x.device)).float().nan_to_num(0, 0, 0)
    channel_size = sample.abs().mean(1, keepdim=True).clamp(min=1e-30)
    length = torch.linalg.vector_norm(sample / channel_size, dim=-1, keepdim=True)
    return sample * (OUTLIER_LENGTH * length.mean(1, keepdim=True) / length.clamp(min=1e-30)).clamp(max=1)


def second_moment(sample: Tensor) -> Tensor:
    """[heads, dim, dim]."""
    return sample.mT @ sample / sample.shape[1]
