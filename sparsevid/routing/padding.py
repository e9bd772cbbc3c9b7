"""Tells a mask that only hides the text's padding, which can be sliced off instead, from any other."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .call import Sample

# Masks that were found to be padding. Looking waits for the device, and a model's layers usually share one mask.
_CONFIRMED = WeakIdKeyDictionary()


def padding_mask(lengths: list[int], tokens: int, device: torch.device) -> Tensor:
    """Bool [batch, 1, 1, tokens]."""
    positions = torch.arange(tokens, device=device)
    mask = torch.stack([positions < length for length in lengths])[:, None, None]
    _CONFIRMED[mask] = _state(mask, lengths)
    return mask


def real_lengths(mask: Tensor | None, samples: list[Sample], tokens: int) -> list[int] | None:
    """Each sample's tokens before its padding; None if `mask` does anything else."""
    if mask is None:
        return [tokens] * len(samples)
    if mask.shape != (len(samples), 1, 1, tokens) or mask.dtype != torch.bool:
        return None
    if len(lengths := told_lengths(samples)) < len(samples):
        return None
    if _CONFIRMED.get(mask) != _state(mask, lengths):
        if not torch.equal(mask, padding_mask(lengths, tokens, mask.device)):
            return None
        _CONFIRMED[mask] = _state(mask, lengths)
    return lengths


def told_lengths(samples: list[Sample]) -> list[int]:
    return [sample.length for sample in samples if sample.length is not None]


def _state(mask: Tensor, lengths: list[int]) -> tuple[int, ...]:
    return 0 if mask.is_inference() else mask._version, *lengths
