"""What one default call costs beside its attention kernel, counted at full size with no device."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..attention import attend_sample
from ..devices import torch_sdpa
from ..masks.layout import Grid, Layout, Video
from ..masks.sabi import BlockShape, block_count
from ..masks.scores import QUERY_STEP
from ..ops.backend import Backend
from ..ops.backends.ascend import BlitzBackend
from ..ops.backends.cuda.triton import TritonBackend
from ..ops.backends.portable import PortableBackend
from ..ops.costs import ASCEND, Cost, assumed_density, nvidia_cost, paying_tokens
from ..plan import make_plan
from ..runtime.decision import AT_PURE_NOISE
from ..settings import DEFAULT_TOLERANCE, Settings

# Operations by how they treat their first argument.
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "scalar_tensor"}
_DO_NOT_READ = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_READ_WHAT_THEY_RETURN = {"index_select", "gather", "index"}
_WRITE_SOME_PLACES = {"index_put_", "scatter_"}

DIM = 128
CARDS = {
    "A100": (80, "triton"),
    "RTX 4090": (89, "triton int8"),
    "RTX 5090": (120, "triton int8"),
    "H100": (90, "triton"),
    "B200": (100, "triton"),
}


def assumption(tolerance: float) -> str:
    """For the user."""
    return (
        f"Tolerance {tolerance:g} is assumed to keep {assumed_density(tolerance):.2f} of the blocks, and "
        f"{assumed_density(tolerance * AT_PURE_NOISE):.2f} at pure noise, as on V-JEPA 2. Your model may need more."
    )


class Trace(TorchDispatchMode):
    """Each operation is one launch that moves all its inputs and outputs once; an indexed one, only what it picks.

    Whatever the host reads back is zero.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.waits = self.moved_bytes = self.held_bytes = self.peak_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def count_launch(self, tensors: Iterable[Tensor], more_bytes: int = 0) -> None:
        self.launches += 1
        self.moved_bytes += sum(map(_bytes_of, tensors)) + more_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.waits += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        inputs, outputs = ([x for x in tree_leaves(tree) if isinstance(x, Tensor)] for tree in ((args, kwargs), result))
        if func.is_view or not any(x.is_meta for x in outputs):
            return result
        self._hold(outputs, {x.untyped_storage() for x in inputs})
        if name in _NO_LAUNCH or not any(x.numel() for x in outputs):
            return result
        if name in _READ_WHAT_THEY_RETURN:
            self.count_launch([*inputs[1:], *outputs, *outputs])
        elif name in _WRITE_SOME_PLACES:
            self.count_launch(inputs[1:], inputs[-1].numel() * outputs[0].element_size())
        else:
            self.count_launch([*inputs[name in _DO_NOT_READ :], *outputs])
        return result

    def _hold(self, outputs: list[Tensor], given: set[torch.UntypedStorage]) -> None:
        for storage in {x.untyped_storage() for x in outputs} - given:
            if storage not in self._storages:
                self._storages.add(storage)
                self.held_bytes += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)

    def _release(self, size: int) -> None:
        self.held_bytes -= size


def _bytes_of(x: Tensor) -> int:
    """A broadcast axis is read once."""
    return x.element_size() * torch.Size(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride).numel()


class Shape(NamedTuple):
    heads: int
    grid: Grid
    text: int = 0


# Of the presets of those names.
SHAPES = {"hunyuanvideo": Shape(24, (33, 45, 80), 6), "wan": Shape(12, (21, 30, 52)), "wan2.2": Shape(40, (21, 45, 80))}


# For the kernels that touch only some tokens of a tensor: how many. The attention's own keys are no overhead.
_PICKED: dict[str, Callable[[dict[str, Any]], dict[str, int]]] = {
    "attending.block_sparse": lambda _: {"K": 0, "V": 0},
    "projecting.centre_sample": lambda given: dict.fromkeys("QK", len(given["Q"]) * given["count"]),
    "describing.sample_offsets": lambda given: dict.fromkeys("KV", given["Weighted"][..., 0].numel()),
    "scoring.describe_columns": lambda given: {"K": given["Sampled"][..., 0].numel()},
    "scoring.add_up_scores": lambda given: {"Q": given["Order"].numel() // QUERY_STEP},
    "probing.compare_probes": lambda given: {"Out": 2 * given["Tokens"].numel()},
}


class _TracedTriton(TritonBackend):
    def __init__(self, trace: Trace, precision: str) -> None:
        super().__init__(precision=precision, launch=self._count)
        self.trace = trace

    def _count(self, name: str, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        picked = _PICKED[name](arguments) if name in _PICKED else {}
        tensors = {key: x for key, x in arguments.items() if isinstance(x, Tensor)}
        more = sum(tokens * DIM * tensors[key].element_size() for key, tokens in picked.items())
        self.trace.count_launch((x for key, x in tensors.items() if key not in picked), more)


class _TracedBlitz(BlitzBackend):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def on(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def attend_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, sabi: Tensor, block_shape: BlockShape, scale: float
    ) -> tuple[Tensor, Tensor]:
        return _counted_attention(self.trace, q, sabi)

    def fusion_operator(self, q: Tensor, k: Tensor, v: Tensor, heads: int, layout: str, **options: Any) -> Any:
        out, by_head = q.new_empty(q.shape), q.transpose(1, 2) if layout == "BSND" else q
        peak, total = q.new_empty(2, *by_head.shape[:3], 8, dtype=torch.float32)
        self.trace.count_launch([q, k, v, out, peak, total, *(x for x in options.values() if isinstance(x, Tensor))])
        return out, peak, total


class _TracedPortable(PortableBackend):
    def __init__(self, tokens: int) -> None:
        self.columns = block_count(tokens, self.block_shape_for(tokens)[1])

    def lengths_on_host(self, lengths: Tensor) -> list[int]:
        """From half to one and a half times the assumed density, beside the centroids."""
        rows, columns = len(lengths.tolist()), self.columns
        mean = assumed_density(DEFAULT_TOLERANCE) * columns
        return [round(mean * (1.5 - row / rows)) + block_count(columns, self.run_length) for row in range(rows)]


class _FusedSdpa(torch.overrides.TorchFunctionMode):
    """On meta tensors SDPA would build its scores, as it does not on CUDA."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_sdpa:
            return _counted_attention(self.trace, *(x for x in args if x is not None))[0]
        return func(*args, **kwargs or {})


def _counted_attention(trace: Trace, q: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    trace.count_launch([q, *others, out, lse])
    return out, lse


def trace_call(backend_name: str, shape: Shape) -> Trace:
    """The second call of its shape. Its peak includes the output, and the tables that the first call left."""
    trace, tokens = Trace(), math.prod(shape.grid) + shape.text
    precision = "int8" if backend_name.endswith("int8") else "full"
    others = {"blitz": _TracedBlitz(trace), "portable": _TracedPortable(math.prod(shape.grid))}
    backend = others.get(backend_name) or _TracedTriton(trace, precision)
    plan = make_plan(Settings(), backend, Layout(Video(*shape.grid)))
    # Tokens before heads, as models lay them out.
    q, k, v = torch.empty(3, tokens, shape.heads, DIM, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    with trace, _FusedSdpa(trace):
        for _ in range(2):
            trace.launches = trace.waits = trace.moved_bytes = 0
            attend_sample(plan, q, k, v, DIM**-0.5, torch.empty_like(q))
    return trace


def bench_cost() -> list[dict[str, Any]]:
    traces = {
        (backend, workload): trace_call(backend, shape)
        for backend in ("triton", "triton int8", "blitz", "portable")
        for workload, shape in SHAPES.items()
    }
    return [
        {
            "backend": backend,
            "workload": workload,
            "launches": trace.launches,
            "waits": trace.waits,
            "moved_gb": trace.moved_bytes / 1e9,
            "peak_gib": trace.peak_bytes / 2**30,
        }
        for (backend, workload), trace in traces.items()
    ]


def break_evens() -> list[dict[str, Any]]:
    """The tokens from which a default call should pay, for few and for many heads, and against SageAttention."""
    costs = {name: nvidia_cost(*card) for name, card in CARDS.items()} | {"Ascend 910B2": ASCEND}

    def tokens(cost: Cost, heads: int, dense_kernel: str = "") -> int | None:
        return paying_tokens(cost, assumed_density(DEFAULT_TOLERANCE), heads, DIM, dense_kernel, Backend.min_tokens)

    return [
        {
            "device": name,
            "12 heads": tokens(cost, 12),
            "40 heads": tokens(cost, 40),
            "12, with Sage": tokens(cost, 12, "sage"),
        }
        for name, cost in costs.items()
    ]
