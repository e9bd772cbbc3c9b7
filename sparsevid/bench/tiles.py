"""The Triton kernel's tile settings, for tuning `default_tiles` on a GPU."""

import dataclasses
import functools
from typing import Any

from ..masks.frame import Frame
from ..ops.problem import Problem
from ..ops.triton import Tiles, TritonBackend, default_tiles
from .baselines import dense_kernels
from .kernel import density_of
from .timing import Work, those_that_run, time_interleaved
from .workload import Workload

CANDIDATES = [
    Tiles(*shape, descriptors=descriptors)
    for shape in ((128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 4), (64, 128, 4, 2), (64, 64, 4, 3))
    for descriptors in (True, False)
] + [default_tiles(89)]


def bench_tiles(workload: Workload) -> list[dict[str, Any]]:
    dataclasses.replace(workload, backend=TritonBackend.name).kernel()  # raises where Triton cannot run
    (q, k, v), block_shape = workload.qkv(), TritonBackend.block_shape
    dense, densities = dense_kernels(q, k, v), {}
    rivals: dict[Any, Work] = dict(dense)
    for sparsity in workload.sparsities:
        problem = Problem(
            q, k, v, workload.random_sabi(sparsity, block_shape, Frame()), block_shape, workload.dim**-0.5
        )
        densities[sparsity] = density_of(problem.sabi)
        rivals |= those_that_run(
            {(t, sparsity): functools.partial(TritonBackend(t).attend, problem) for t in CANDIDATES}
        )
    seconds = time_interleaved(rivals, workload.device, workload.rounds)
    baseline = min(seconds.pop(name) for name in dense)
    return [
        {
            **tiles._asdict(),
            "sparsity": sparsity,
            "ms": time * 1000,
            "GFLOP/s": workload.dense_flop * densities[sparsity] / time / 1e9,
            "speed-up": baseline / time,
        }
        for (tiles, sparsity), time in sorted(seconds.items(), key=lambda item: (item[0][1], item[1]))
    ]
