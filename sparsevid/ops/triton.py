"""The `triton` back end, for NVIDIA GPUs from sm_80 on."""

import contextlib
import importlib.util
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import Backend
from .pooling import as_runs
from .problem import Case, Problem
from .sabi import block_count, mask_from_sabi
from .tail import estimate_dtype

MAX_DIM, MIN_BLOCK = 128, 32
MAX_TOKEN_STRIDE = 2**22  # offsets within a tile are 32-bit


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    descriptors: bool
    edge_keys: int = 32  # per step of the masked loops, which need more registers per key


def default_tiles(capability: int) -> Tiles:
    """The largest that fit the architecture's shared memory without spilling registers."""
    if capability // 10 in (9, 10):
        return Tiles(128, 128, 8, 3, descriptors=True)
    if capability == 80:
        return Tiles(128, 64, 8, 3, descriptors=False)
    return Tiles(128, 32, 8, 3, descriptors=False, edge_keys=16)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class TritonBackend(Backend):
    name = "triton"
    device_type = "cuda"
    tail_group = 64  # every row multiplies all the centroids, which then cost 1.6% of dense
    min_tokens = 16384

    def __init__(self, tiles: Tiles | None = None) -> None:
        self.tiles = tiles

    def why_missing(self) -> str | None:
        return None if importlib.util.find_spec("triton") else "triton is not installed: pip install triton"

    def why_unfit(self, case: Case) -> str | None:
        if _interpreting():
            if case.dtype == torch.bfloat16:
                return "Triton's interpreter cannot compute in bf16"
        elif case.device.type != "cuda" or torch.version.hip or _capability(case.device) < 80:
            return "it needs an NVIDIA GPU of sm_80 or later"
        elif case.dtype == torch.float32:
            return "it takes bf16 and fp16, not fp32"
        if case.dim > MAX_DIM or case.dim % 16:
            return f"it takes head dims that are multiples of 16 up to {MAX_DIM}, not {case.dim}"
        if any(block < MIN_BLOCK or block & (block - 1) for block in case.block_shape):
            return f"it takes blocks that are powers of two from {MIN_BLOCK} on, not {case.block_shape}"
        return None

    def attend(self, problem: Problem) -> tuple[Tensor, Tensor]:
        from .triton_kernel import block_sparse_kernel

        device, (batch, heads, queries, _) = problem.q.device, problem.q.shape
        arguments = kernel_arguments(problem, self.tiles or default_tiles(_capability(device)))
        with _on(device):
            block_sparse_kernel[block_count(queries, arguments["TILE_Q"]), heads, batch](**arguments)
        return arguments["Out"], arguments["Lse"]

    def squared_attention(self, q: Tensor, centroids: Tensor, block_q: int) -> Tensor:
        from .triton_scores import squared_attention_kernel

        arguments = scoring_arguments(q, centroids, block_q)
        by_tile, tiles_per_row = arguments["Out"], block_q // arguments["TILE_Q"]
        with _on(q.device):
            squared_attention_kernel[by_tile.shape[1], len(q)](**arguments)
        return by_tile if tiles_per_row == 1 else as_runs(by_tile, tiles_per_row, 1).sum(2)


def scoring_arguments(q: Tensor, centroids: Tensor, block_q: int) -> dict[str, Any]:
    q, (heads, runs, dim), tile_q = _loadable(q[None])[0], centroids.shape, min(block_q, 128)
    return {
        "Q": q, "Centroids": centroids.to(estimate_dtype(q)).contiguous(),
        "Out": centroids.new_empty(heads, block_count(q.shape[1], tile_q), runs),
        "q_head": q.stride(0), "q_token": q.stride(1), "queries": q.shape[1], "runs": runs,
        "DIM": dim, "WIDE_DIM": 1 << (dim - 1).bit_length(), "TILE_Q": tile_q, "TILE_RUNS": 64,
        "num_warps": 8, "num_stages": 2, "enable_fp_fusion": True,
    }  # fmt: skip


def kernel_arguments(problem: Problem, tiles: Tiles) -> dict[str, Any]:
    from triton.tools.tensor_descriptor import TensorDescriptor

    # The kernel scales after it takes maxima and masks, which only a positive scale allows.
    q, scale = (problem.q, problem.scale) if problem.scale > 0 else (problem.q * problem.scale, 1.0)
    (q, k, v), extra = map(_loadable, (q, problem.k, problem.v)), problem.extra_keys()
    (_, heads, queries, dim), (block_q, block_kv) = q.shape, problem.block_shape
    wide_dim, tile_kv = 1 << (dim - 1).bit_length(), min(tiles.keys, block_kv)
    k_tiles, v_tiles = (
        TensorDescriptor.from_tensor(x, [1, 1, tile_kv, wide_dim]) if tiles.descriptors else None for x in (k, v)
    )
    # Without a tail the kernel reads neither, but it needs pointers of the same type.
    covariances = (problem.tail.key_covariance, problem.tail.key_value_covariance) if problem.tail else (q[:0], q[:0])
    of_keys, of_values = (x.to(estimate_dtype(q)).contiguous() for x in covariances)
    strides = {
        f"{name}_{axis}": stride
        for name, x in zip("qkv", (q, k, v), strict=True)
        for axis, stride in zip(("batch", "head", "token"), x.stride(), strict=False)
    }
    return dict(
        Q=q, K=k, V=v, KTiles=k_tiles, VTiles=v_tiles,
        ExtraK=extra.k.contiguous(), ExtraV=extra.v.contiguous(), ExtraBias=extra.bias, ExtraBlock=extra.block,
        KeyCovariance=of_keys, KeyValueCovariance=of_values, centroids=problem.centroids,
        Sabi=problem.sabi.contiguous(), Kept=mask_from_sabi(problem.sabi, problem.columns).to(torch.int8).contiguous(),
        Out=q.new_empty(q.shape), Lse=q.new_empty(q.shape[:3], dtype=torch.float32), **strides,
        heads=heads, queries=queries, keys=k.shape[2], extras=len(extra.bias), sabi_width=problem.sabi.shape[3],
        scale=float(scale), DIM=dim, WIDE_DIM=wide_dim, BLOCK_Q=block_q, BLOCK_KV=block_kv,
        TILE_Q=min(tiles.queries, block_q), TILE_KV=tile_kv, TILE_EDGE=tiles.edge_keys, DESCRIPTORS=tiles.descriptors,
        num_warps=tiles.warps, num_stages=tiles.stages, enable_fp_fusion=True,
    )  # fmt: skip


def _loadable(x: Tensor) -> Tensor:
    """As it is if its rows are dense and aligned to 16 bytes, as descriptors and vector loads need."""
    aligned = all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in x.stride()[:3])
    if aligned and x.stride(3) == 1 and x.stride(2) <= MAX_TOKEN_STRIDE and x.data_ptr() % 16 == 0:
        return x
    return x.new_empty(x.shape).copy_(x)
