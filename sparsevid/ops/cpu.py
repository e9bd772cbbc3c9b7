"""The `cpu` back end: the C++ kernel of csrc/, called through its C interface."""

import ctypes
import functools
import importlib.util
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from .backend import Backend
from .problem import Case, Problem

INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # fastest first
MAX_DIM = 256
_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _TensorView(ctypes.Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("batch_stride", "head_stride", "token_stride")))


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, _TensorView) for name in ("q", "k", "v", "extra_k", "extra_v", "out")),
        *((name, c_void_p) for name in ("lse", "sabi", "extra_bias", "extra_block")),
        *((name, c_int64) for name in ("batch", "heads", "queries", "keys", "extras", "dim")),
        *((name, c_int64) for name in ("block_q", "block_kv", "sabi_width", "dtype")),
        ("scale", c_double),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("sparsevid.ops._cpu_kernel")
    if spec is None:
        raise OSError("the C++ kernel was not built; install g++ or clang, then reinstall sparsevid")
    library = ctypes.CDLL(spec.origin)
    library.sparsevid_supports.argtypes = (c_char_p,)
    library.sparsevid_attend.argtypes = (ctypes.POINTER(_Problem), c_char_p, c_int)
    library.sparsevid_supports.restype = library.sparsevid_attend.restype = c_bool
    return library


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return [name for name in INSTRUCTION_SETS if _library().sparsevid_supports(name.encode())]


class CpuBackend(Backend):
    name = "cpu"
    device_type = "cpu"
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
        tensors = [x if x.stride(3) == 1 else x.contiguous() for x in (problem.q, problem.k, problem.v, *extra[:2])]
        arguments = _Problem(
            *(_TensorView(x.data_ptr(), *x.stride()[:3]) for x in (*tensors, out)),
            *(x.data_ptr() for x in (lse, sabi, extra.bias, extra.block)),
            *(batch, heads, queries, problem.k.shape[2], len(extra.bias), dim),
            *(*problem.block_shape, sabi.shape[3], _DTYPE_CODES[problem.q.dtype], problem.scale),
        )
        instruction_set = self.instruction_set or instruction_sets()[0]
        if not _library().sparsevid_attend(arguments, instruction_set.encode(), torch.get_num_threads()):
            raise MemoryError("the CPU kernel could not get its scratch memory or threads")
        return out.to(problem.q.dtype), lse
