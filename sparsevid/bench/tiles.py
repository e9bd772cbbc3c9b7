"""The Triton kernel's tile settings, for tuning `default_tiles` on a GPU."""

import dataclasses
import functools
from typing import Any, NamedTuple

from ..masks.frame import Frame
from ..ops.problem import Problem
from ..ops.triton import TritonBackend
from ..ops.triton_launch import capability
from ..ops.triton_tiles import Tiles, default_tiles
from .baselines import dense_kernels
from .kernel import density_of
from .timing import Work, those_that_run, time_interleaved
from .workload import Workload

OTHER_SHAPES = ((128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 4, 3), (128, 32, 8, 3), (64, 64, 4, 3))


class Candidate(NamedTuple):
    precision: str
    block_keys: int
    tiles: Tiles


def candidates(architecture: int) -> list[Candidate]:
    """The defaults, narrow blocks with and without gathering, and other shapes. Each takes seconds to compile."""
    full, int8 = default_tiles(architecture), default_tiles(architecture, "int8")
    wide = Tiles(128, max(full.keys, 64), 8, 2, descriptors=False, edge_keys=full.edge_keys)
    found = [
        Candidate("full", 128, full),
        Candidate("int8", 128, int8),
        Candidate("full", 128, full._replace(descriptors=False)),
        *(
            Candidate("full", keys, wide._replace(gather=gather))
            for keys, gather in ((32, True), (32, False), (64, True))
        ),
        Candidate("int8", 32, int8),
        Candidate("int8", 128, int8._replace(keys=128, stages=2)),
        *(Candidate("full", 128, Tiles(*shape, full.descriptors, full.edge_keys)) for shape in OTHER_SHAPES),
    ]
    return list(dict.fromkeys(found))


def bench_tiles(workload: Workload) -> list[dict[str, Any]]:
    dataclasses.replace(workload, backend=TritonBackend.name).kernel()  # raises where Triton cannot run
    q, k, v = workload.qkv()
    dense, densities = dense_kernels(q, k, v), {}
    rivals: dict[Any, Work] = dict(dense)
    for sparsity in workload.sparsities:
        masks = {keys: workload.random_sabi(sparsity, (128, keys), Frame()) for keys in (32, 64, 128)}
        for each in candidates(capability(workload.device)):
            problem = Problem(q, k, v, masks[each.block_keys], (128, each.block_keys), workload.dim**-0.5)
            work = functools.partial(TritonBackend(each.tiles, each.precision).attend, problem)
            rivals |= those_that_run({(each, sparsity): work})
            densities[each, sparsity] = density_of(problem.sabi)
    seconds = time_interleaved(rivals, workload.device, workload.rounds)
    baseline = min(seconds.pop(name) for name in dense)
    return [
        {
            "precision": each.precision,
            "block": f"128x{each.block_keys}",
            **each.tiles._asdict(),
            "sparsity": sparsity,
            "ms": time * 1000,
            "GFLOP/s": workload.dense_flop * densities[each, sparsity] / time / 1e9,
            "speed-up": baseline / time,
        }
        for (each, sparsity), time in sorted(seconds.items(), key=lambda item: (item[0][1], item[1]))
    ]
