"""The paths that take everything, a bias and dropout included, on any device."""

from collections import defaultdict

import torch
from torch import Tensor

from ..sdpa import torch_sdpa
from .problem import PackedProblem


def attend_one_by_one(problem: PackedProblem) -> Tensor:
    """No copies and no padding: the fastest on a CPU."""
    q_sizes, k_sizes, outs = problem.q_lengths.sizes, problem.k_lengths.sizes, []
    k, v = problem.keys_for_every_head()
    places = [None] * len(q_sizes) if problem.positions is None else problem.positions.split(q_sizes)
    for q_part, k_part, v_part, place in zip(
        problem.q.split(q_sizes), k.split(k_sizes), v.split(k_sizes), places, strict=True
    ):
        if not len(q_part) or not len(k_part):
            outs.append(q_part * 0)
            continue
        bias = problem.bias
        if bias is not None:
            bias = (
                bias[None, :, : len(q_part), : len(k_part)] if place is None else bias[None, :, place[:, None], place]
            )
        outs.append(_sdpa(problem, q_part[None], k_part[None], v_part[None], bias)[0])
    return torch.cat(outs)


def attend_in_buckets(problem: PackedProblem) -> Tensor:
    """Sequences within a factor of two are padded into one batch, so an accelerator gets few launches."""
    buckets, device = defaultdict(list), problem.q.device
    q_lengths, k_lengths = problem.q_lengths, problem.k_lengths
    for sequence, (queries, keys) in enumerate(zip(q_lengths.sizes, k_lengths.sizes, strict=True)):
        if queries and keys:
            buckets[(queries - 1).bit_length(), (keys - 1).bit_length()].append(sequence)
    (k, v), out = problem.keys_for_every_head(), problem.q * 0
    for sequences in buckets.values():
        (q_index, q_real), (k_index, k_real) = (
            _padded(lengths.bounds, sequences) for lengths in (q_lengths, k_lengths)
        )
        real = q_real.flatten().nonzero()[:, 0]
        q_index, k_index, k_real, real = (x.to(device, non_blocking=True) for x in (q_index, k_index, k_real, real))
        bias = torch.where(k_real, 0, -torch.inf)[:, None, None].to(k.dtype)
        if problem.bias is not None and problem.positions is None:
            bias = bias + problem.bias[:, : q_index.shape[1], : k_index.shape[1]]
        elif problem.bias is not None and problem.positions is not None:
            places = problem.positions[q_index]
            bias = bias + problem.bias[:, places[:, :, None], places[:, None]].transpose(0, 1)
        part = _sdpa(problem, problem.q[q_index], k[k_index], v[k_index], bias).flatten(0, 1)
        out.index_copy_(0, q_index.flatten()[real], part[real])
    return out


def _padded(bounds: list[int], sequences: list[int]) -> tuple[Tensor, Tensor]:
    """[sequences, longest] token indices, the last repeated as filler, and which of them are real."""
    starts, stops = (torch.tensor([[bounds[i + end]] for i in sequences], device="cpu") for end in (0, 1))
    index = starts + torch.arange(int((stops - starts).max()), device="cpu")
    return index.minimum(stops - 1), index < stops


def _sdpa(problem: PackedProblem, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """On [batch, tokens, heads, dim]."""
    if bias is not None and problem.causal:
        future = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).triu(1)
        bias = torch.where(future, -torch.inf, bias)
    bias, causal = (None, problem.causal) if bias is None else (bias.to(q.dtype), False)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch_sdpa(q, k, v, bias, problem.dropout_p, causal, scale=problem.scale).transpose(1, 2)
