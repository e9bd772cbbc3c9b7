"""The kernel alone: against its rivals, and over block shapes, frames and Triton's tiles."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..masks.sabi import PADDING, BlockShape, block_count, entries_of
from ..masks.selection import Frame
from ..ops.backend import Problem
from ..ops.backends.cuda.launch import architecture
from ..ops.backends.cuda.triton import Tiles, TritonBackend, default_tiles
from ..settings import Settings
from .baselines import compiled_flex, dense_kernels, matrix_products
from .stages import whole_call
from .workload import Work, Workload, grid_of, those_that_run, time_interleaved

SWEEP_SHAPES = ((128, 128), (128, 256), (128, 512), (256, 512), (512, 512), (1024, 1024))
LATENT_FRAMES = 33  # HunyuanVideo's, for the size of the sweep's frame

OTHER_SHAPES = ((128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 4, 3), (128, 32, 8, 3), (64, 64, 4, 3))


def kernel_work(workload: Workload, qkv: tuple[Tensor, ...], sabi: Tensor, block_shape: BlockShape) -> Work:
    problem = Problem(qkv[0], qkv[1], qkv[2], sabi, block_shape, workload.dim**-0.5, needs_lse=False)
    return functools.partial(workload.kernel(block_shape).attend, problem)


def density_of(sabi: Tensor) -> float:
    return float((entries_of(sabi) != PADDING).float().mean())


def bench_kernel(workload: Workload, flex: bool = True) -> list[dict[str, Any]]:
    qkv, backend = workload.qkv(), workload.kernel()
    dense, (products, product_flop) = dense_kernels(*qkv), matrix_products(workload.device, workload.dtype)
    rivals: dict[tuple[str, float | None], Work] = {(name, None): work for name, work in (dense | products).items()}
    flop = {(name, None): product_flop if name in products else workload.dense_flop for name, _ in rivals}
    sparse_flop = {}
    for sparsity in workload.sparsities:
        sabi = workload.random_sabi(sparsity, backend.block_shape, Frame())
        sparse_flop[sparsity] = workload.dense_flop * density_of(sabi)
        rivals[f"sparsevid {backend.label}", sparsity] = kernel_work(workload, qkv, sabi, backend.block_shape)
        if flex:
            flex_work = compiled_flex(qkv[0], qkv[1], qkv[2], sabi, backend.block_shape)
            rivals |= those_that_run({("FlexAttention", sparsity): flex_work})
    seconds = time_interleaved(rivals, workload.device, workload.rounds)
    baseline = min(seconds[name, None] for name in dense)
    return [
        {
            "kernel": name,
            "tokens": None if name in products else workload.tokens,
            "sparsity": sparsity,
            "ms": time * 1000,
            "GFLOP/s": (flop[name, None] if sparsity is None else sparse_flop[sparsity]) / time / 1e9,
            "speed-up": None if name in products else baseline / time,
        }
        for (name, sparsity), time in seconds.items()
    ]


def bench_sweep(workload: Workload) -> list[dict[str, Any]]:
    """Block shape by frame by sparsity, as BSA's authors report it."""
    qkv, per_frame = workload.qkv(), block_count(workload.tokens, LATENT_FRAMES)
    dense = dense_kernels(*qkv)
    rivals: dict[Any, Work] = dict(dense)
    for shape in SWEEP_SHAPES:
        rows, columns = (block_count(workload.tokens, block) for block in shape)
        for frame in (Frame(), Frame(block_count(per_frame, shape[1]), 1, block_count(per_frame, shape[0]), 1)):
            for sparsity in workload.sparsities:
                if frame.blocks(rows, columns) <= int(rows * columns * (1 - sparsity)):
                    sabi = workload.random_sabi(sparsity, shape, frame)
                    rivals[shape, frame, sparsity, density_of(sabi)] = kernel_work(workload, qkv, sabi, shape)
    seconds = time_interleaved(rivals, workload.device, workload.rounds)
    baseline = min(seconds.pop(name) for name in dense)
    return [
        {
            "block": "x".join(map(str, shape)),
            "frame": ",".join(map(str, frame)),
            "sparsity": sparsity,
            "density": density,
            "ms": time * 1000,
            "speed-up": baseline / time,
        }
        for (shape, frame, sparsity, density), time in seconds.items()
    ]


class Candidate(NamedTuple):
    precision: str
    block_keys: int
    tiles: Tiles


def candidates(target: int | str) -> list[Candidate]:
    """The defaults, narrow blocks with and without gathering, and other shapes. Each takes seconds to compile."""
    full, int8 = default_tiles(target), default_tiles(target, "int8")
    wide = full._replace(keys=max(full.keys, 64), stages=2, descriptors=False, extra_keys=32)
    shapes = (Tiles(*shape, full.descriptors, min(shape[1], full.extra_keys), full.edge_keys) for shape in OTHER_SHAPES)
    found = [
        Candidate("full", 128, full),
        Candidate("int8", 128, int8),
        Candidate("full", 128, full._replace(descriptors=False, extra_keys=32)),
        *(Candidate("full", keys, wide._replace(gather=on)) for keys, on in ((32, True), (32, False), (64, True))),
        Candidate("int8", 32, int8),
        Candidate("int8", 128, int8._replace(keys=128, stages=2)),
        *(Candidate("full", 128, tiles) for tiles in shapes),
    ]
    return list(dict.fromkeys(found))


def tile_work(workload: Workload, qkv: Sequence[Tensor], each: Candidate, sparsity: float) -> Work:
    """The attention of a real call, with its tail and its unequal rows."""
    backend, calls = TritonBackend(each.tiles, each.precision), list[Any]()

    def record(*arguments: Any) -> list[Tensor]:
        calls.append(arguments)
        return TritonBackend.attend_ordered(backend, *arguments)

    vars(backend)["attend_ordered"] = record
    whole_call(backend, Settings(sparsity, block_shape=(128, each.block_keys)), qkv, grid_of(workload.tokens))
    return lambda: [TritonBackend.attend_ordered(backend, *arguments) for arguments in calls]


def bench_tiles(workload: Workload) -> Iterator[dict[str, Any]]:
    dataclasses.replace(workload, backend=TritonBackend.name).kernel()  # raises where Triton cannot run
    qkv = workload.structured_qkv()
    dense = dense_kernels(*qkv)
    for sparsity, each in itertools.product(workload.sparsities, candidates(architecture(workload.device))):
        made = functools.cache(functools.partial(tile_work, workload, qkv, each, sparsity))
        if those_that_run({each: made}):
            seconds = time_interleaved({**dense, "ours": made()}, workload.device, workload.rounds)
            yield {
                "precision": each.precision,
                "block": f"128x{each.block_keys}",
                **each.tiles._asdict(),
                "sparsity": sparsity,
                "ms": seconds["ours"] * 1000,
                "GFLOP/s": workload.dense_flop * (1 - sparsity) / seconds["ours"] / 1e9,
                "speed-up": min(seconds[name] for name in dense) / seconds["ours"],
            }
