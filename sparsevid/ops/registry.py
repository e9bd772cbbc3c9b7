"""The one place that chooses a back end."""

import functools
import warnings

import torch

from .backend import Backend
from .blitz import BlitzBackend
from .cpu import CpuBackend
from .npu import TorchNpuBackend
from .problem import BlockShape, Case
from .reference import ReferenceBackend
from .selfcheck import self_check
from .triton import TritonBackend

REFERENCE = ReferenceBackend()
# In order of preference.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (CpuBackend(), TritonBackend(), BlitzBackend(), TorchNpuBackend(), REFERENCE)
}


class BackendError(RuntimeError):
    """The back end that the user named cannot be used."""


@functools.cache
def why_unusable(backend: Backend, case: Case) -> str | None:
    if reason := backend.why_missing() or backend.why_unfit(case):
        return reason
    with torch.autocast("cpu", enabled=False):
        fault = None if backend is REFERENCE else self_check(backend, case)
    return fault and f"it failed its self-check: {fault}"


@functools.cache
def choose_backend(
    name: str, device: torch.device, dtype: torch.dtype, dim: int, block_shape: BlockShape | None
) -> Backend | None:
    """The named back end, or the best sound one for `auto`; None if there is no kernel for such calls.

    Without `block_shape`, each back end is tried at its own.
    """
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"backend must be one of auto, {', '.join(BACKENDS)}, not {name!r}")
    wanted = [b for b in BACKENDS.values() if b.device_type == device.type] if name == "auto" else [BACKENDS[name]]
    chosen, faults = None, []
    for backend in wanted:
        reason = why_unusable(backend, Case(device, dtype, dim, block_shape or backend.block_shape))
        if reason is None:
            chosen = backend
            break
        faults.append(f"the {backend.name} back end cannot be used: {reason}")
    if faults and name != "auto":
        raise BackendError(faults[0])
    if faults or chosen is None:
        cause = "; ".join(faults) or f"there is no kernel for {device.type} devices"
        outcome = f"Using {chosen.name}." if chosen else "Attention is not accelerated."
        warnings.warn(f"sparsevid: {cause}. {outcome}", RuntimeWarning, stacklevel=1)
    return chosen
