"""What the Ascend back ends share. Their kernels take no bias, so text and tail are computed beside them."""

import importlib
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .backend import MAX_LOGITS, Backend
from .merge import merge_attention
from .problem import BlockShape, KeysValues, Problem
from .sabi import mask_from_sabi
from .tail import Tail, saturated


def torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def why_no_module(name: str, remedy: str) -> str | None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed: {remedy}"
    except Exception as error:  # without CANN, torch_npu fails in many ways
        return f"{name} does not load: {error}"
    return None


class AscendBackend(Backend):
    device_type = "npu"
    block_shape = (128, 512)
    tail_group = 128
    min_tokens = 16384

    @abstractmethod
    def attend_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, kept: Tensor, block_shape: BlockShape, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Tensors are contiguous, and every row of the bool mask `kept` has a block."""

    def why_missing(self) -> str | None:
        return why_no_module("torch_npu", "see docs/ascend.md")

    def attend(self, problem: Problem) -> tuple[Tensor, Tensor]:
        q, k, v = (x.contiguous() for x in (problem.q, problem.k, problem.v))
        kept = mask_from_sabi(problem.sabi, problem.columns)
        # An empty row returns garbage, so it borrows the first block and its result is discarded.
        empty = ~kept.any(-1, keepdim=True)
        filled = torch.cat([kept[..., :1] | empty, kept[..., 1:]], -1)
        out, lse = self.attend_blocks(q, k, v, filled, problem.block_shape, problem.scale)
        no_keys = empty.expand(-1, -1, -1, problem.block_shape[0]).flatten(2)[..., : q.shape[2]]
        parts = [(out, lse.masked_fill(no_keys, -torch.inf))]
        if problem.text is not None:
            parts.append(_fused_attention(q, problem.text, problem.scale))
        if problem.tail is not None:
            parts.append(_attend_tail(problem, problem.tail, kept))
        return merge_attention(*zip(*parts, strict=True))

    def dense(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return _fused_attention(q, KeysValues(k, v), scale)[0]


def _fused_attention(q: Tensor, keys: KeysValues, scale: float) -> tuple[Tensor, Tensor]:
    tensors = (x.contiguous() for x in (q, *keys))
    out, peak, total, *_ = torch_npu().npu_fusion_attention(*tensors, q.shape[1], "BNSD", scale=scale)
    return out, peak[..., 0] + total[..., 0].log()


def _attend_tail(problem: Problem, tail: Tail, kept: Tensor) -> tuple[Tensor, Tensor]:
    q, block_q, centroids = problem.q, problem.block_shape[0], tail.k.shape[2]
    extra = problem.extra_keys()
    bias, owners = extra.bias[:centroids], extra.block[:centroids].long()
    keys, values = tail.k.float().mT * problem.scale, tail.v.float()
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    rows = max(1, MAX_LOGITS // (q.shape[0] * q.shape[1] * block_q * centroids))
    for row in range(0, kept.shape[2], rows):
        queries = slice(row * block_q, (row + rows) * block_q)
        logits = q[:, :, queries].float() @ keys
        row_bias = torch.where(kept[:, :, row : row + rows].index_select(3, owners), -torch.inf, bias)
        logits += row_bias[:, :, :, None].expand(-1, -1, -1, block_q, -1).flatten(2, 3)[:, :, : logits.shape[2]]
        boost, shift = tail.correction(q[:, :, queries], problem.scale)
        # A row that keeps every block gets NaN here, which its lse of -inf tells the merge to ignore.
        out[:, :, queries] = saturated(logits.softmax(-1) @ values + shift, q.dtype)
        lse[:, :, queries] = logits.logsumexp(-1) + boost
    return out, lse
