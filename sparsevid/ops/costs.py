"""What a sparse call costs on each accelerator, against a dense one.

The rates are others' published ones, at head dim 128, and the counts are `sparsevid bench cost`'s. None was timed with
our kernels. The model is fixed, so that no timing ever changes a result.
"""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

import torch

# Tolerance: density. V-JEPA 2 needs these at 32768 tokens with CUDA's blocks, but for the first.
ASSUMED_DENSITIES = {0.0001: 1.0, 0.002: 0.56, 0.005: 0.42, 0.01: 0.31, 0.02: 0.2, 0.04: 0.1, 0.08: 0.036}
# Arithmetic beside the kept blocks, as shares of the dense call's: the tail and the probes; the scores and the trial.
AFTER_CHOOSING, BEFORE_CHOOSING = 0.02, 0.015
LEFT_AFTER_CHOOSING = 0.3  # of the launches and the traffic


class Cost(NamedTuple):
    dense_tflops: float
    sage_tflops: float
    kernel_tflops: float  # on the kept blocks
    terabytes_per_second: float
    launches: int = 100
    launch_seconds: float = 15e-6  # a tolerance waits for the device, which exposes the time that Python takes
    fast_kernels: tuple[str, ...] = ("sage",)  # parts of the names of those that reach `sage_tflops`
    passes: int = 30  # over one 16-bit [heads, tokens, dim], beside the kept blocks

    def paying_density(self, heads: int, tokens: float, dim: int, dense_kernel: str, *, chosen: bool = False) -> float:
        """Below which a call is faster than that dense kernel. With `chosen`, what choosing took is spent already."""
        is_fast = any(name in dense_kernel.lower() for name in self.fast_kernels)
        dense_tflops = self.sage_tflops if is_fast else self.dense_tflops
        every_block = 4 * heads * tokens * dim / (self.kernel_tflops * 1e12)  # seconds for each token
        traffic = self.passes * 2 * heads * dim / (self.terabytes_per_second * 1e12)
        overhead = (traffic + self.launches * self.launch_seconds / tokens) / every_block
        beside = LEFT_AFTER_CHOOSING * overhead if chosen else overhead + BEFORE_CHOOSING
        return self.kernel_tflops / dense_tflops - beside - AFTER_CHOOSING


@functools.lru_cache  # every attention call asks
def paying_tokens(cost: Cost, density: float, heads: int, dim: int, dense_kernel: str, least: int) -> int | None:
    """From which a call at that density is the faster."""
    lengths = range(least, 2**24, 256)
    first = bisect.bisect(lengths, False, key=lambda n: cost.paying_density(heads, n, dim, dense_kernel) > density)
    return lengths[first] if first < len(lengths) else None


# Its kernel's rate is from Blitz's own speed-up of 1.76 at sparsity 0.5, for 128×256.
ASCEND = Cost(134, 134, 134 * 1.76 / 2, 1.5, launches=1400, launch_seconds=5e-6, passes=145)


def nvidia_cost(capability: int, label: str) -> Cost:
    """Older and smaller cards take their family's fastest, which overrates the launches."""
    if capability // 10 == 9:
        return Cost(600, 882, 450, 2.6)
    if capability // 10 == 10:
        return Cost(1430, 1430, 1070 if label == "cudnn" else 746, 6.5)
    if capability == 80:
        return Cost(200, 320, 170, 1.7)
    # With int8 scores we do what SageAttention 1 does, taken at 85% of its rate.
    dense, sage_1, sage_2, bandwidth = (214, 479, 643, 1.5) if capability // 10 == 12 else (164, 322, 493, 0.9)
    return Cost(dense, sage_2, 0.85 * sage_1 if label.endswith("int8") else dense, bandwidth)


def amd_cost(architecture: str) -> Cost:
    """Its SDPA is a Triton kernel too, so ours is taken at 85% of that."""
    dense, bandwidth = (350, 4.0) if architecture.startswith("gfx9") else (60, 0.6)
    return Cost(dense, 2 * dense, 0.85 * dense, bandwidth)


def portable_cost(device: torch.device) -> Cost | None:
    """SDPA loses a quarter to the gathers, and half where a bias rules out its fastest kernel."""
    if device.type == "cpu":
        return None
    dense, share, bandwidth = 20.0, 0.75, 0.3
    if device.type == "cuda" and not torch.version.hip and (major := torch.cuda.get_device_capability(device)[0]) >= 8:
        own = nvidia_cost(10 * major + (major == 8) * 9, "")
        dense, share, bandwidth = own.dense_tflops, 0.5, own.terabytes_per_second
    return Cost(dense, 4 * dense, share * dense, bandwidth, 1650, 10e-6, ("sage", "flash", "aiter", "kitchen"), 150)


def assumed_density(tolerance: float) -> float:
    """Between the known ones, it falls in a straight line with the tolerance's logarithm."""
    for (low, at_low), (high, at_high) in itertools.pairwise(ASSUMED_DENSITIES.items()):
        if tolerance < high:
            return at_low + (at_high - at_low) * math.log(max(tolerance / low, 1)) / math.log(high / low)
    return at_high
