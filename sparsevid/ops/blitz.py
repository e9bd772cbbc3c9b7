"""The `blitz` back end: Ascend's Blitz sparse attention, through the one form of call that is known to be right."""

import importlib
from typing import Any

import torch
from torch import Tensor

from .ascend import AscendBackend
from .backend import why_no_module
from .problem import BlockShape, Case

BLOCK_SIZES = (128, 256, 512, 1024)
_BUILD = "build torch_bsa from a current ops-transformer, as docs/ascend.md shows"


def _kernel() -> Any:
    return importlib.import_module("torch_bsa").blitz_sparse_attention


class BlitzBackend(AscendBackend):
    name = "blitz"

    def why_missing(self) -> str | None:
        if reason := super().why_missing() or why_no_module("torch_bsa", _BUILD):
            return reason
        if "block_shape" not in (_kernel().__doc__ or ""):
            return f"this torch_bsa is too old to return the log-sum-exp; to upgrade, {_BUILD}"
        return None

    def why_unfit(self, case: Case) -> str | None:
        if case.dtype != torch.bfloat16 or case.dim != 128:
            return f"it is only known to be right for bf16 and head dim 128, not {case.dtype} and {case.dim}"
        if not set(case.block_shape) <= set(BLOCK_SIZES):
            return f"it takes blocks of {BLOCK_SIZES}, not {case.block_shape}"
        return None

    def attend_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, sabi: Tensor, block_shape: BlockShape, scale: float
    ) -> tuple[Tensor, Tensor]:
        # The kernel silently ignores `sabi` for a batch, or without lengths; its default scale is 1.
        results = [
            _kernel()(
                q[i : i + 1],
                k[i : i + 1],
                v[i : i + 1],
                sabi=sabi[i : i + 1],
                actual_seq_lengths=[q.shape[2]],
                actual_seq_lengths_kv=[k.shape[2]],
                num_heads=q.shape[1],
                num_key_value_heads=q.shape[1],
                scale_value=scale,
                input_layout="BNSD",
                softmax_lse_flag=True,
                block_shape=list(block_shape),
            )
            for i in range(len(q))
        ]
        if len(results) == 1:
            return results[0]
        return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])
