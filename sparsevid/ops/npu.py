"""The `torch_npu` back end: the block-sparse operator that ships with torch_npu."""

import torch
from torch import Tensor

from .ascend import AscendBackend, torch_npu
from .problem import BlockShape, Case
from .sabi import block_count, mask_from_sabi


class TorchNpuBackend(AscendBackend):
    name = "torch_npu"

    def why_missing(self) -> str | None:
        if reason := super().why_missing():
            return reason
        if not hasattr(torch_npu(), "npu_block_sparse_attention"):
            return "this torch_npu lacks npu_block_sparse_attention: upgrade to 2.10 or later"
        return None

    def why_unfit(self, case: Case) -> str | None:
        if case.dtype == torch.float32 or case.dim not in (64, 128):
            return f"it takes bf16 and fp16 at head dims 64 and 128, not {case.dtype} at {case.dim}"
        if case.block_shape[1] % 128:
            return f"it takes key blocks that are multiples of 128, not {case.block_shape[1]}"
        return None

    def attend_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, sabi: Tensor, block_shape: BlockShape, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = torch_npu().npu_block_sparse_attention(
            q,
            k,
            v,
            mask_from_sabi(sabi, block_count(k.shape[2], block_shape[1])).to(torch.int8),
            list(block_shape),
            q_input_layout="BNSD",
            kv_input_layout="BNSD",
            num_key_value_heads=k.shape[1],
            scale_value=scale,
            inner_precise=_inner_precise(q.device),
            softmax_lse_flag=1,
        )
        return out, lse[..., 0]


def _inner_precise(device: torch.device) -> int:
    """0 is a softmax in fp32, which bf16 requires. Ascend 950, which early drivers call 910_95, takes only 4."""
    return 4 if torch_npu().npu.get_device_name(device).startswith(("Ascend950", "Ascend910_95")) else 0
