"""The Ascend back ends, `blitz` and `torch_npu`. Their kernels take no bias, so text and tail are computed apart."""

import contextlib
import importlib
import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from ...devices import is_out_of_memory
from ...masks.sabi import PADDING, BlockShape, block_count, entries_of, mask_from_sabi, sabi_from_entries
from ...masks.stages import Stages
from ...masks.tail import Tail
from ...masks.tokens import KeysValues
from ..backend import Backend, Case, Problem, merge_into, saturated, why_no_module
from ..costs import ASCEND

MAX_MASK = 2**30  # bytes of the tail's mask, at a time

BLITZ_BLOCKS = (128, 256, 512, 1024)
_BUILD = "build torch_bsa from a current ops-transformer, as docs/hardware.md shows"


def torch_npu() -> Any:
    return importlib.import_module("torch_npu")


class AscendStages(Stages):
    def __init__(self, backend: "AscendBackend") -> None:
        self.backend = backend

    def exact_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return self.backend.fused_attention(q[None], KeysValues(k[None], v[None]), scale)[0][0]


class AscendBackend(Backend):
    device_type = "npu"
    block_shape = (128, 256)
    run_length = 128
    copy_factor = 1.25
    cost = ASCEND

    def __init__(self) -> None:
        self.stages = AscendStages(self)

    @abstractmethod
    def attend_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, sabi: Tensor, block_shape: BlockShape, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Tensors are contiguous, and every row of `sabi` has a block."""

    def why_missing(self) -> str | None:
        return why_no_module("torch_npu", f'pip install "torch_npu=={torch.__version__.partition("+")[0]}.*"')

    def on(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """The Blitz binding runs on the current device, whatever the tensors are on."""
        return torch_npu().npu.device(device)

    def fusion_operator(self, q: Tensor, k: Tensor, v: Tensor, heads: int, layout: str, **options: Any) -> Any:
        return torch_npu().npu_fusion_attention(q, k, v, heads, layout, **options)

    def fused_attention(
        self, q: Tensor, keys: KeysValues, scale: float, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`hidden` is bool [batch, heads, queries, keys], and leaves every query a key."""
        # Models lay tokens out before heads. Told so, the operator needs no copy of the keys.
        tokens_first = not keys.k.is_contiguous() and keys.k.transpose(1, 2).is_contiguous()
        heads, layout = q.shape[1], "BSND" if tokens_first else "BNSD"
        q, k, v = ((x.transpose(1, 2) if tokens_first else x).contiguous() for x in (q, *keys))
        out, peak, total, *_ = self.fusion_operator(q, k, v, heads, layout, atten_mask=hidden, scale=scale)
        return out.transpose(1, 2) if tokens_first else out, peak[..., 0] + total[..., 0].log()

    def attend(self, problem: Problem) -> tuple[Tensor, Tensor]:
        q, k, v = (x.contiguous() for x in (problem.q, problem.k, problem.v))
        row_of = torch.arange(q.shape[2], dtype=torch.int32, device=q.device) // problem.block_shape[0]
        # An empty row returns garbage, so it borrows the first block and its result is discarded.
        entries = entries_of(problem.sabi)
        is_empty = entries[..., 0] == PADDING
        entries[..., 0].masked_fill_(is_empty, 0)
        with self.on(q.device):
            arguments = q, k, v, sabi_from_entries(entries), problem.block_shape, problem.scale
            try:
                out, lse = self.attend_blocks(*arguments)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                torch_npu().npu.empty_cache()  # Blitz takes its workspace from outside torch's cache
                out, lse = self.attend_blocks(*arguments)
        no_keys = is_empty.index_select(2, row_of)
        lse = lse.masked_fill(no_keys, -torch.inf)
        if problem.text is not None:
            merge_into(out, lse, *self.fused_attention(q, problem.text, problem.scale))
        if problem.tail is None:
            return out.masked_fill_(no_keys[..., None], 0) if problem.text is None else out, lse
        per_column = problem.block_shape[1] // problem.tail.run_length
        owners = torch.arange(problem.centroids, dtype=torch.int32, device=q.device) // per_column
        hidden = problem.mask.index_select(3, owners)
        step = max(1, MAX_MASK // hidden[:, :, 0].numel())
        doubts = torch.empty_like(lse) if problem.doubts is None else problem.doubts
        for rows, *part in zip(row_of.split(step), *(x.split(step, 2) for x in (q, out, lse, doubts)), strict=True):
            self._add_tail(problem, problem.tail, hidden, rows, *part)
        return saturated(out, q.dtype), lse

    def _add_tail(
        self,
        problem: Problem,
        tail: Tail,
        hidden: Tensor,
        row_of: Tensor,
        q: Tensor,
        out: Tensor,
        lse: Tensor,
        doubts: Tensor,
    ) -> None:
        """`hidden` is [batch, heads, rows, centroids]. Whole runs all have one bias, which is added to their lse."""
        (whole, left_over), exact_lse = divmod(problem.k.shape[2], tail.run_length), lse.clone()
        parts = []
        if whole:
            all_hidden = hidden[..., :whole].all(-1, keepdim=True)
            mask = (hidden[..., :whole] & ~all_hidden).index_select(2, row_of)
            centroids = KeysValues(tail.k[:, :, :whole], tail.v[:, :, :whole])
            part, part_lse = self.fused_attention(q, centroids, problem.scale, mask)
            bias = torch.where(all_hidden[..., 0], -torch.inf, math.log(tail.run_length)).index_select(2, row_of)
            parts.append((part, part_lse + bias))
            del mask  # before the correction takes its room
        if left_over:
            logit = (q @ (tail.k[:, :, whole:] * problem.scale).mT)[..., 0]
            bias = torch.where(hidden[..., whole], -torch.inf, math.log(left_over)).index_select(2, row_of)
            parts.append((tail.v[:, :, whole:], logit + bias))
        boost, shift, shift_factor = tail.correction_factors(q, problem.scale)
        for part, part_lse in parts:
            merge_into(out, lse, part, part_lse + boost)
        tail_share = 1 - (exact_lse - lse).exp()
        doubts.copy_(tail_share * boost)
        out.addcmul_(shift, (tail_share * shift_factor)[..., None].to(shift.dtype))


def _blitz_kernel() -> Any:
    return importlib.import_module("torch_bsa").blitz_sparse_attention


class BlitzBackend(AscendBackend):
    name = "blitz"

    def why_missing(self) -> str | None:
        if reason := super().why_missing() or why_no_module("torch_bsa", _BUILD):
            return reason
        if "block_shape" not in (_blitz_kernel().__doc__ or ""):
            return f"this torch_bsa is too old to return the log-sum-exp; to upgrade, {_BUILD}"
        return None

    def why_unfit(self, case: Case) -> str | None:
        if case.dtype != torch.bfloat16 or case.dim != 128:
            return f"it is only known to be right for bf16 and head dim 128, not {case.dtype} and {case.dim}"
        if not set(case.block_shape) <= set(BLITZ_BLOCKS):
            return f"it takes blocks of {BLITZ_BLOCKS}, not {case.block_shape}"
        return None

    def attend_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, sabi: Tensor, block_shape: BlockShape, scale: float
    ) -> tuple[Tensor, Tensor]:
        # The kernel silently ignores `sabi` for a batch, or without lengths; its default scale is 1.
        results = [
            _blitz_kernel()(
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
