"""Runs a back end's attention on small cases against the reference, because kernels fail silently."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..devices import is_out_of_memory
from ..masks.sabi import block_count, sabi_from_mask
from ..masks.tail import Tail
from ..masks.tokens import KeysValues, Orders
from .backend import Backend, Case, Problem
from .backends.reference import ReferenceBackend

# Rounding leaves under 0.01 in bf16; a wrong mask or scale leaves over 0.2.
TOLERANCE = 0.03
_TEXT, _RUN_LENGTH, _LEAST_COLUMNS = 300, 32, 12
_EMPHASIS = 6  # of the values of the text and of the last block, which are few


def self_check(backend: Backend, case: Case) -> str | None:
    """What `backend` gets wrong on such calls; None if nothing. A lack of memory is no verdict, and is raised."""
    try:
        return _attention_fault(backend, case) or _ordering_fault(backend, case)
    except Exception as error:  # a vendor's kernel may raise anything
        if is_out_of_memory(error):
            raise
        return f"it raised {type(error).__name__}: {error}"


def _attention_fault(backend: Backend, case: Case) -> str | None:
    """With the tail and the text, with the tail alone, and with neither: each may be a kernel of its own."""
    reference, whole = _reference_for(backend), _problem(case, backend.checked_keys)
    for problem in (replace(whole, text=None, tail=None), replace(whole, text=None), whole):
        there = _moved(problem, backend, case.device)
        out, lse = (x.to("cpu", torch.float32) for x in backend.attend(there))
        expected_out, expected_lse = reference.attend(here := _moved(problem, reference, problem.q.device))
        if not agrees(out, expected_out):
            unmasked, _ = reference.attend(replace(problem, sabi=sabi_from_mask(torch.ones_like(problem.mask))))
            return "it ignores its block mask" if agrees(out, unmasked) else "its output is wrong"
        if lse.shape != expected_lse.shape or not (lse - expected_lse).abs().max() <= TOLERANCE:
            return "its log-sum-exp is wrong"
        assert there.doubts is not None
        assert here.doubts is not None
        if not backend.corrects_by_row and not (there.doubts.cpu() - here.doubts).abs().max() <= 2 * TOLERANCE:
            return "its doubts are wrong"
    return None


def _ordering_fault(backend: Backend, case: Case) -> str | None:
    whole, outs, lses = _problem(case, backend.checked_keys), [], []
    for each, device in ((backend, case.device), (_reference_for(backend), torch.device("cpu"))):
        problem, generator = _moved(whole, each, device), torch.Generator("cpu").manual_seed(0)
        places = (torch.rand(2, x.shape[2], generator=generator, device="cpu") for x in (problem.q, problem.k))
        out = problem.q.new_zeros(problem.q.shape[2], 2, case.dim).transpose(0, 1)
        lses.append(each.attend_ordered(problem, Orders(*(x.argsort().to(device) for x in places)), out))
        outs.append(out.cpu().float())
    if not agrees(outs[0], outs[1]):
        return "it misreads the order of the tokens"
    gap = (torch.cat(lses[0]).cpu() - torch.cat(lses[1])).abs().max()
    return None if gap <= TOLERANCE else "its log-sum-exp is wrong"


def _reference_for(backend: Backend) -> Backend:
    return ReferenceBackend(backend.precision, backend.corrects_by_row)


def agrees(out: Tensor, expected: Tensor) -> bool:
    """Query by query, so that one bad row is not averaged away."""
    expected = expected.float()
    return out.shape == expected.shape and bool(
        ((out - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all()
    )


def _problem(case: Case, least_keys: int) -> Problem:
    """On the CPU. Ragged last blocks, rows of different lengths, and a scale that no kernel has as its default."""
    generator, (block_q, block_kv) = torch.Generator("cpu").manual_seed(0), case.block_shape

    def random(*shape: int) -> Tensor:
        return torch.randn(1, 2, *shape, generator=generator, dtype=torch.float32, device="cpu")

    def tokens(count: int, factor: int = 1) -> Tensor:
        return (random(count, case.dim) * factor).to(case.dtype)

    columns, run_length = max(least_keys // max(block_kv, _RUN_LENGTH), _LEAST_COLUMNS), math.gcd(block_kv, _RUN_LENGTH)
    keys = columns * block_kv - block_kv // 16
    q, k, v = tokens(block_q + min(block_q, 9)), tokens(keys), tokens(keys)
    v[:, :, -block_kv:] *= _EMPHASIS
    kept = random(2, columns) > 0.8
    kept[:, 0, :, -7:], kept[:, 1, :, 0] = True, True
    runs, mixing = block_count(keys, run_length), random(case.dim, case.dim) * case.dim**-0.5
    tail = Tail(tokens(runs), tokens(runs), run_length, mixing @ mixing.mT, mixing)
    text, doubts = KeysValues(tokens(_TEXT), tokens(_TEXT, _EMPHASIS)), torch.zeros_like(random(q.shape[2]))
    return Problem(q, k, v, sabi_from_mask(kept), case.block_shape, 1.5 * case.dim**-0.5, text, tail, doubts)


def _moved(problem: Problem, backend: Backend, device: torch.device) -> Problem:
    problem = problem if backend.takes_sabi else replace(problem, sabi=problem.mask, known_mask=problem.mask)
    return Problem(**tree_map_only(Tensor, lambda x: x.to(device, copy=True), vars(problem)))
