"""The `cpu` back end: the C++ kernel of csrc/, called through its C interface."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from .backend import Backend
from .halving import FEATURES, shuffle
from .problem import Case, Problem
from .sabi import block_count
from .tail import saturated

INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # fastest first
MAX_DIM = 256
_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _TensorView(ctypes.Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("batch_stride", "head_stride", "token_stride")))


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, _TensorView) for name in ("q", "k", "v", "extra_k", "extra_v", "out")),
        *((name, c_void_p) for name in ("lse", "sabi", "extra_bias", "extra_block")),
        *((name, c_void_p) for name in ("key_covariance", "key_value_covariance")),
        *((name, c_int64) for name in ("batch", "heads", "queries", "keys", "centroids", "extras", "dim")),
        *((name, c_int64) for name in ("block_q", "block_kv", "sabi_width", "dtype")),
        ("scale", c_double),
    )


class _Scoring(ctypes.Structure):
    _fields_ = (
        ("q", _TensorView),
        *((name, c_void_p) for name in ("centroids", "out")),
        *((name, c_int64) for name in ("heads", "queries", "runs", "dim", "block_q", "dtype")),
    )


class _Halving(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("points", "order")),
        *((name, c_int64) for name in ("head_stride", "heads", "tokens", "block", "leaf")),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("sparsevid.ops._cpu_kernel")
    if spec is None:
        raise OSError("the C++ kernel was not built; install g++ or clang, then reinstall sparsevid")
    library = ctypes.CDLL(spec.origin)
    library.sparsevid_supports.argtypes = (c_char_p,)
    library.sparsevid_supports.restype = c_bool
    for name, arguments in (("attend", _Problem), ("score", _Scoring), ("halve", _Halving)):
        function = getattr(library, f"sparsevid_{name}")
        function.argtypes, function.restype = (ctypes.POINTER(arguments), c_char_p, c_int), c_bool
    return library


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return [name for name in INSTRUCTION_SETS if _library().sparsevid_supports(name.encode())]


class CpuBackend(Backend):
    name = "cpu"
    device_type = "cpu"
    block_shape = (128, 32)  # the kernel takes any list of keys, so narrow blocks cost it nothing
    min_content_tokens = 0

    def __init__(self, instruction_set: str | None = None) -> None:
        if instruction_set is not None and instruction_set not in instruction_sets():
            raise ValueError(f"this processor runs {', '.join(instruction_sets())}, not {instruction_set!r}")
        self.instruction_set = instruction_set

    def why_missing(self) -> str | None:
        try:
            _library()
        except OSError as error:
            return str(error)
        return None

    def why_unfit(self, case: Case) -> str | None:
        if case.device.type != "cpu":
            return f"it takes CPU tensors, not {case.device.type}"
        if case.dtype not in _DTYPE_CODES:
            return f"it takes fp32, bf16 and fp16, not {case.dtype}"
        if case.dim > MAX_DIM:
            return f"it takes head dims up to {MAX_DIM}, not {case.dim}"
        return None

    def attend(self, problem: Problem) -> tuple[Tensor, Tensor]:
        extra, sabi = problem.extra_keys(), problem.sabi.contiguous()
        batch, heads, queries, dim = problem.q.shape
        out = problem.q.new_empty(problem.q.shape, dtype=torch.float32)
        lse = out.new_empty(out.shape[:3])
        # Named, so that any copies outlive the call.
        tensors = [_with_dense_rows(x) for x in (problem.q, problem.k, problem.v, extra.k, extra.v)]
        tail = problem.tail
        covariances = [x.contiguous() for x in (tail.key_covariance, tail.key_value_covariance)] if tail else []
        arguments = _Problem(
            *(_view(x) for x in (*tensors, out)),
            *(x.data_ptr() for x in (lse, sabi, extra.bias, extra.block)),
            *([x.data_ptr() for x in covariances] or (None, None)),
            *(batch, heads, queries, problem.k.shape[2], problem.centroids, len(extra.bias), dim),
            *(*problem.block_shape, sabi.shape[3], _DTYPE_CODES[problem.q.dtype], problem.scale),
        )
        self._call(_library().sparsevid_attend, arguments)
        return saturated(out, problem.q.dtype), lse

    def squared_attention(self, q: Tensor, centroids: Tensor, block_q: int) -> Tensor:
        q, centroids = _with_dense_rows(q), centroids.contiguous()
        (heads, queries, dim), runs = q.shape, centroids.shape[1]
        out = centroids.new_empty(heads, block_count(queries, block_q), runs)
        sizes = heads, queries, runs, dim, block_q, _DTYPE_CODES[q.dtype]
        self._call(_library().sparsevid_score, _Scoring(_view(q[None]), centroids.data_ptr(), out.data_ptr(), *sizes))
        return out

    def content_order(self, points: Tensor, block: int, leaf: int) -> Tensor:
        (heads, tokens, features), leaf = points.shape, min(leaf, block)
        if points.stride()[1:] != (FEATURES, 1) or features != FEATURES:
            points = torch.nn.functional.pad(points, (0, FEATURES - features)).contiguous()
        order = shuffle(tokens, points.device).repeat(heads, 1)
        arguments = _Halving(points.data_ptr(), order.data_ptr(), points.stride(0), heads, tokens, block, leaf)
        self._call(_library().sparsevid_halve, arguments)
        return order

    def _call(self, function: Callable[..., bool], arguments: ctypes.Structure) -> None:
        instruction_set = self.instruction_set or instruction_sets()[0]
        if not function(arguments, instruction_set.encode(), torch.get_num_threads()):
            raise MemoryError("the CPU kernel could not get its scratch memory or threads")


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _view(x: Tensor) -> _TensorView:
    return _TensorView(x.data_ptr(), *x.stride()[:3])
