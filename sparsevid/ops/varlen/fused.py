"""The accelerators' own variable-length kernels. They take half precision, and neither bias nor dropout."""

import functools

import torch
from torch import Tensor

from ..ascend import torch_npu
from .problem import PackedProblem

NPU_MAX_SEQUENCES = 1024
_NPU_MASK_SIZE, _NPU_TOP_LEFT_CAUSAL = 2048, 2


def attend_flash(problem: PackedProblem) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    k, v = problem.keys_for_every_head()
    out = varlen_attn(
        problem.q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        problem.q_lengths.bounds_on(problem.q.device),
        problem.k_lengths.bounds_on(problem.q.device),
        max(problem.q_lengths.sizes),
        max(problem.k_lengths.sizes),
        scale=problem.scale,
        window_size=(-1, 0 if problem.causal else -1),
    )
    assert isinstance(out, Tensor)
    return out


def attend_npu(problem: PackedProblem) -> Tensor:
    causal = {"atten_mask": _future(problem.q.device), "sparse_mode": _NPU_TOP_LEFT_CAUSAL} if problem.causal else {}
    return torch_npu().npu_fusion_attention(
        *(x.contiguous() for x in (problem.q, problem.k, problem.v)),
        problem.q.shape[1],
        "TND",
        scale=problem.scale,
        actual_seq_qlen=problem.q_lengths.bounds[1:],
        actual_seq_kvlen=problem.k_lengths.bounds[1:],
        **causal,
    )[0]


@functools.cache
def _future(device: torch.device) -> Tensor:
    """The operator's compressed causal mask, of one size for every length. True excludes."""
    return torch.ones(_NPU_MASK_SIZE, _NPU_MASK_SIZE, dtype=torch.bool, device=device).triu(1)
