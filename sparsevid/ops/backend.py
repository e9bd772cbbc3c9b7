"""What a back end provides."""

import dataclasses
import importlib
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .gather import head_groups, put_back, take
from .problem import BlockShape, Case, Orders, Problem
from .sdpa import torch_sdpa
from .stages import Stages

PRECISIONS = ("full", "int8")


class Backend(ABC):
    name: str
    device_type: str | None = None  # where `auto` tries it
    optional = False  # `auto` passes over it in silence where it is missing or unfit
    block_shape: BlockShape = (128, 128)
    tail_group = 32  # keys per centroid
    precision = "full"  # of the kept blocks' scores
    min_tokens = 4096  # where sparse attention starts to pay
    max_scores = 2**24  # blocks that are scored at a time
    stages = Stages()

    @property
    def label(self) -> str:
        return self.name if self.precision == "full" else f"{self.name} {self.precision}"

    def variants(self, device: torch.device, precision: str) -> list["Backend"]:
        """Itself as set up for `device` and `precision`, best first; none if it lacks that precision."""
        return [self] if precision in ("auto", self.precision) else []

    def why_missing(self) -> str | None:
        """Why it cannot be loaded, and how to get it; None if it can."""
        return None

    def why_unfit(self, case: Case) -> str | None:
        """Why it cannot take such calls; None if it can."""
        return None

    @abstractmethod
    def attend(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """`out` in the queries' dtype, and `lse` in fp32."""

    def attend_ordered(self, problem: Problem, orders: Orders, out: Tensor) -> list[Tensor]:
        """The same for one sample whose `sabi` and tail count tokens in `orders`.

        Each result goes to its query's own place in `out`, a strided [heads, queries, dim]. Returns `lse` in the order
        of the rows, for one group of heads after the other.
        """
        lses = []
        for heads in head_groups(problem.k[0]):
            part, q_order, k_order = problem.of_heads(heads), orders.q[heads], orders.k[heads]
            q, k, v = take(part.q[0], q_order), take(part.k[0], k_order), take(part.v[0], k_order)
            attended, lse = self.attend(dataclasses.replace(part, q=q[None], k=k[None], v=v[None]))
            lses.append(lse[0])
            put_back(attended[0], q_order, out[heads])
            del q, k, v, attended  # before the next heads' copies are made
        return lses

    def dense(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Plain attention, for the text queries."""
        return torch_sdpa(q, k, v, scale=scale)


def why_no_module(name: str, remedy: str) -> str | None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed: {remedy}"
    except Exception as error:  # without its driver, a vendor's package fails in many ways
        return f"{name} does not load: {error}"
    return None
