"""Runs each step of building a mask on a small case, against plain PyTorch on the CPU."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backend import Backend
from .halving import FEATURES
from .out_of_memory import is_out_of_memory
from .parts import Span
from .problem import Case
from .sabi import entries_of
from .stages import Stages

TOLERANCE = 0.1  # bf16 leaves a third of it
_POINTS = 2400
_SPANS = (Span(5, 2100, 256, 256), Span(2100, 2390, 128, 64))  # every size of sample, and ragged ends

Run = Callable[..., Any]  # a step on its device, with its arguments and results on the CPU


class StageError(RuntimeError):
    """Even PyTorch's own version of a step is wrong on this device."""


def checked_stages(backend: Backend, case: Case) -> tuple[Stages, dict[str, str]]:
    """The back end's steps, with PyTorch's in place of any that is wrong, and what is wrong with those."""
    stages, faults = copy.copy(backend.stages), {}
    for name in _CHECKS:
        if fault := _fault(backend.stages, name, backend, case):
            if _fault(Stages(), name, backend, case):
                raise StageError(f"its step {name} {fault}")
            faults[name] = fault
            setattr(stages, name, getattr(Stages(), name))
    return stages, faults


def _fault(stages: Stages, name: str, backend: Backend, case: Case) -> str | None:
    def run(*arguments: Any) -> Any:
        result = getattr(stages, name)(*(x.to(case.device) if isinstance(x, Tensor) else x for x in arguments))
        return result.cpu() if isinstance(result, Tensor) else [x.cpu() for x in result]

    try:
        return None if _CHECKS[name](run, backend, case) else "is wrong"
    except Exception as error:  # a compiler or a vendor's kernel may raise anything
        if is_out_of_memory(error):
            raise
        return f"raised {type(error).__name__}: {error}"


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed), dtype=torch.float32, device="cpu")


def _close(found: Tensor, expected: Tensor) -> bool:
    """Row by row, so that one bad row is not averaged away."""
    length = functools.partial(torch.linalg.vector_norm, dim=-1)
    return found.shape == expected.shape and bool((length(found - expected) <= TOLERANCE * length(expected)).all())


def _inverse_root(run: Run, backend: Backend, case: Case) -> bool:
    factor = _random(2, FEATURES, 2 * FEATURES) / (2 * FEATURES)
    return _close(run(factor @ factor.mT), Stages().inverse_root(factor @ factor.mT))


def _content_order(run: Run, backend: Backend, case: Case) -> bool:
    """Rounding moves tokens that lie on a cut, so the order is judged by how compact its leaves are."""
    points = (_random(1, _POINTS, 3) @ _random(3, FEATURES, seed=1)).to(case.dtype)
    found, expected = run(points, _SPANS)[0], Stages().content_order(points, _SPANS)[0]
    for start, stop, _, leaf in _SPANS:
        ours, theirs = (
            sum(part.var(0).sum() for part in points[0, order[start:stop]].float().split(leaf))
            for order in (found, expected)
        )
        if not ours <= 1.15 * theirs:
            return False
        found[start:stop] = found[start:stop].sort().values
    return found.tolist() == list(range(_POINTS))


def _run_statistics(run: Run, backend: Backend, case: Case) -> bool:
    tokens, mixing = 2 * backend.tail_group + 9, _random(2, case.dim, case.dim, seed=1) / case.dim
    k, v = (_random(2, tokens, 2, case.dim) + 1).to(case.dtype).transpose(1, 2)
    arguments = k, v, _random(2, tokens).argsort(), backend.tail_group, mixing @ mixing.mT
    return all(_close(*pair) for pair in zip(run(*arguments), Stages().run_statistics(*arguments), strict=True))


def _squared_attention(run: Run, backend: Backend, case: Case) -> bool:
    block_q = case.block_shape[0]
    q, order = _random(block_q + 20, 2, case.dim).to(case.dtype).transpose(0, 1), _random(2, block_q + 20).argsort()
    arguments = q, order[:, 11:], _random(2, 77, case.dim, seed=1) * case.dim**-0.5, block_q
    return _close(run(*arguments), Stages().squared_attention(*arguments))


def _highest(run: Run, backend: Backend, case: Case) -> bool:
    scores = _random(9000).round(decimals=1).exp()  # with ties
    chosen = run(scores, 3000)
    return int(chosen.sum()) == 3000 and bool(scores[chosen].min() >= scores[~chosen].max())


def _sabi(run: Run, backend: Backend, case: Case) -> bool:
    kept = _random(1, 2, 2, 1100) > 0
    return torch.equal(entries_of(run(kept)), entries_of(Stages().sabi(kept)))


_CHECKS = {
    "inverse_root": _inverse_root,
    "content_order": _content_order,
    "run_statistics": _run_statistics,
    "squared_attention": _squared_attention,
    "highest": _highest,
    "sabi": _sabi,
}
