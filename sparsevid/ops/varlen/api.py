"""Checks a call of variable-length attention, and chooses its path."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..autocast import without_autocast
from ..checks import check_same_kind
from ..out_of_memory import is_out_of_memory
from ..registry import BackendError
from ..selfcheck import agrees
from .fused import NPU_MAX_SEQUENCES, attend_flash, attend_npu
from .problem import Lengths, PackedProblem
from .sdpa import attend_in_buckets, attend_one_by_one

PATHS: dict[str, Callable[[PackedProblem], Tensor]] = {
    "flash": attend_flash,
    "torch_npu": attend_npu,
    "buckets": attend_in_buckets,
    "loop": attend_one_by_one,
}
_FUSED = {"cuda": "flash", "npu": "torch_npu"}


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | Sequence[int],
    *,
    causal: bool = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    positions: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Differentiable self-attention within each packed sequence.

    Args:
        q, k, v: [tokens, heads, dim]. `k` and `v` may have fewer heads.
        cu_seqlens: The sequences' borders, from 0 to the count of tokens.
        causal: Whether a token sees only itself and those before it.
        scale: Of the logits; dim ** -0.5 by default.
        bias: [heads or 1, span, span], added to the logits.
        positions: [tokens], each token's index into `bias`; by default its place in its sequence.
        dropout_p: Of the attention weights.
        backend: auto, flash, torch_npu, buckets or loop.

    Returns:
        [tokens, heads, dim].
    """
    check_same_kind(q, k, v)
    alike = q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[::2] == k.shape[::2]
    if not alike or not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(
            "q, k and v must be [tokens, heads, dim], with a whole number of query heads for each key head, "
            f"not {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    bounds = torch.as_tensor(cu_seqlens).flatten().tolist()
    sizes = tuple(stop - start for start, stop in itertools.pairwise(bounds))
    if not sizes or not isinstance(sizes[0], int) or min(sizes) < 0 or bounds[0] != 0 or bounds[-1] != len(q):
        raise ValueError(f"cu_seqlens must be whole numbers that rise from 0 to {len(q)}, not {bounds[:20]}")
    if positions is not None and (positions.shape != q.shape[:1] or (positions < 0).any()):
        raise ValueError(f"positions must be {len(q)} indices, none negative")
    span = int(positions.max()) + 1 if positions is not None and len(q) else max(sizes)
    if bias is not None and (bias.ndim != 3 or len(bias) not in (1, q.shape[1]) or min(bias.shape[1:]) < span):
        raise ValueError(f"bias must be [{q.shape[1]} or 1, {span} or more, {span} or more], not {tuple(bias.shape)}")
    lengths, scale = Lengths(sizes), q.shape[2] ** -0.5 if scale is None else scale
    return attend_packed(PackedProblem(q, k, v, lengths, lengths, scale, causal, bias, positions, dropout_p), backend)


def attend_packed(problem: PackedProblem, backend: str = "auto") -> Tensor:
    if backend not in ("auto", *PATHS):
        raise ValueError(f"backend must be one of auto, {', '.join(PATHS)}, not {backend!r}")
    q, named = problem.q, backend != "auto"
    path = backend if named else _FUSED.get(q.device.type, "")
    if path in _FUSED.values() and len(q) and len(problem.k):
        reason = _why_unfit(problem, path) or _self_check(path, q.device, q.dtype, q.shape[2], named)
        if reason is None:
            return PATHS[path](_without_empty_sequences(problem))
        if named:
            raise BackendError(f"the {path} back end cannot be used: {reason}")
    general = backend if backend in ("loop", "buckets") else "loop" if q.device.type == "cpu" else "buckets"
    return PATHS[general](problem)


def _why_unfit(problem: PackedProblem, path: str) -> str | None:
    if path == "flash" and torch.__version__ < "2.11":
        return f"it needs torch 2.11 or later, not {torch.__version__}"
    if problem.bias is not None or problem.dropout_p or problem.q.dtype == torch.float32:
        return "it takes bf16 and fp16, without bias or dropout"
    if any(
        queries and not keys for queries, keys in zip(problem.q_lengths.sizes, problem.k_lengths.sizes, strict=True)
    ):
        return "a sequence has no keys"
    if path == "torch_npu" and len(problem.q_lengths.sizes) > NPU_MAX_SEQUENCES:
        return f"it takes up to {NPU_MAX_SEQUENCES} sequences"
    return None


def _without_empty_sequences(problem: PackedProblem) -> PackedProblem:
    """To torch_npu, a cumulative length of 0 means that the batch ends."""
    pairs = [pair for pair in zip(problem.q_lengths.sizes, problem.k_lengths.sizes, strict=True) if any(pair)]
    q_lengths, k_lengths = map(Lengths, zip(*pairs, strict=True))
    return dataclasses.replace(problem, q_lengths=q_lengths, k_lengths=k_lengths)


@functools.cache
def _self_check(path: str, device: torch.device, dtype: torch.dtype, dim: int, named: bool) -> str | None:
    lengths, generator, fault = Lengths((5, 1, 70)), torch.Generator("cpu").manual_seed(0), None
    q, k, v = (torch.randn(76, heads, dim, generator=generator, device="cpu").to(dtype) for heads in (4, 2, 2))
    for causal in (False, True):
        on_host = PackedProblem(q.float(), k.float(), v.float(), lengths, lengths, 1.5 * dim**-0.5, causal)
        try:
            there = dataclasses.replace(on_host, q=q.to(device), k=k.to(device), v=v.to(device))
            with without_autocast(torch.device("cpu")), without_autocast(device):
                out, expected = PATHS[path](there).float().cpu(), attend_one_by_one(on_host)
            fault = fault or (None if agrees(out, expected) else "its output is wrong")
        except Exception as error:  # a vendor's kernel may raise anything
            if is_out_of_memory(error):
                raise
            fault = f"it raised {type(error).__name__}: {error}"
    if fault and not named:
        warnings.warn(
            f"sparsevid: {path} attention failed its self-check: {fault}. Using SDPA.", RuntimeWarning, stacklevel=1
        )
    return fault and f"it failed its self-check: {fault}"
