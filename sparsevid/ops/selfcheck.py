"""Runs a back end on a small case against the reference, because attention kernels fail silently."""

import torch
from torch import Tensor

from .backend import Backend
from .out_of_memory import is_out_of_memory
from .problem import Case, KeysValues, Orders, Problem
from .reference import ReferenceBackend
from .sabi import sabi_from_mask
from .tail import Tail

# Rounding leaves under 0.01 in bf16; a wrong mask or scale leaves over 0.2.
TOLERANCE = 0.03
_KEPT = (((1, 0, 0, 1), (0, 1, 0, 0)), ((0, 1, 1, 0), (1, 0, 1, 1)))  # [heads, rows, columns]


def self_check(backend: Backend, case: Case) -> str | None:
    """What `backend` gets wrong on such calls; None if nothing. A lack of memory is no verdict, and is raised."""
    try:
        return _attention_fault(backend, case) or _ordering_fault(backend, case)
    except Exception as error:  # a vendor's kernel may raise anything
        if is_out_of_memory(error):
            raise
        return f"it raised {type(error).__name__}: {error}"


def _attention_fault(backend: Backend, case: Case) -> str | None:
    cpu, reference = torch.device("cpu"), ReferenceBackend(backend.precision)
    kept = torch.tensor([_KEPT], dtype=torch.bool, device=cpu)
    for with_extras in (False, True):
        out, lse = (x.to(cpu, torch.float32) for x in backend.attend(_problem(case, kept, with_extras, case.device)))
        expected_out, expected_lse = reference.attend(_problem(case, kept, with_extras, cpu))
        if not agrees(out, expected_out):
            unmasked, _ = reference.attend(_problem(case, torch.ones_like(kept), with_extras, cpu))
            return "it ignores its block mask" if agrees(out, unmasked) else "its output is wrong"
        if lse.shape != expected_lse.shape or not (lse - expected_lse).abs().max() <= TOLERANCE:
            return "its log-sum-exp is wrong"
    return None


def _ordering_fault(backend: Backend, case: Case) -> str | None:
    kept, outs, lses = torch.tensor([_KEPT], dtype=torch.bool, device="cpu"), [], []
    for each, device in ((backend, case.device), (ReferenceBackend(backend.precision), torch.device("cpu"))):
        problem, generator = _problem(case, kept, True, device), torch.Generator("cpu").manual_seed(0)
        places = (torch.rand(2, x.shape[2], generator=generator, device="cpu") for x in (problem.q, problem.k))
        out = problem.q.new_zeros(problem.q.shape[2], 2, case.dim).transpose(0, 1)
        lses.append(each.attend_ordered(problem, Orders(*(x.argsort().to(device) for x in places)), out))
        outs.append(out.cpu().float())
    if not agrees(outs[0], outs[1]):
        return "it misreads the order of the tokens"
    gap = (torch.cat(lses[0]).cpu() - torch.cat(lses[1])).abs().max()
    return None if gap <= TOLERANCE else "its log-sum-exp is wrong"


def agrees(out: Tensor, expected: Tensor) -> bool:
    """Query by query, so that one bad row is not averaged away."""
    expected = expected.float()
    return out.shape == expected.shape and bool(
        ((out - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all()
    )


def _problem(case: Case, kept: Tensor, with_extras: bool, device: torch.device) -> Problem:
    """Ragged last blocks, rows of different lengths, and a scale that no kernel has as its default."""
    generator, (block_q, block_kv) = torch.Generator("cpu").manual_seed(0), case.block_shape

    def tokens(count: int) -> Tensor:
        values = torch.randn(1, 2, count, case.dim, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(case.dtype).to(device)

    keys = 3 * block_kv + block_kv // 2 + 1
    q, k, v = tokens(block_q + min(block_q, 9)), tokens(min(keys, 4 * block_kv)), tokens(min(keys, 4 * block_kv))
    mixing = torch.randn(1, 2, case.dim, case.dim, generator=generator, dtype=torch.float32, device="cpu")
    mixing = mixing * case.dim**-0.5
    tail = Tail(tokens(4), tokens(4), block_kv, (mixing @ mixing.mT).to(device), mixing.to(device))
    extras = (KeysValues(tokens(5), tokens(5)), tail) if with_extras else ()
    return Problem(q, k, v, sabi_from_mask(kept).to(device), case.block_shape, 1.5 * case.dim**-0.5, *extras)
