"""What one transformer's layers and hooks share. It holds none of them, so that a deleted model is freed at once."""

import functools
import math
import threading
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..routing.call import Call, SampleLayout
from ..routing.reasons import Reason
from ..routing.router import Router
from . import operators, ulysses
from .dense_kernels import attend_densely
from .layout import read_layouts
from .model import Inputs
from .pipelines import fellow_experts
from .table import model_of

ATTACHMENT = "_sparsevid_attachment"  # the attribute that an attached transformer has


class Runtime:
    def __init__(self, transformer: Any, router: Router, layers: list[int]) -> None:
        self.router, self.is_attached, self.experts_checked = router, True, False
        self.transformer_class = type(transformer)
        self.supplies_plan = model_of(type(transformer)).shards_video_only and transformer._cp_plan is None
        self.handles = [operators.new_handle(0, layer) for layer in layers]
        self._start(transformer)

    def _start(self, transformer: nn.Module | None) -> None:
        """Makes all that a copy cannot take over."""
        self.transformer: Any = type(None) if transformer is None else weakref.ref(transformer)
        self.model = model_of(self.transformer_class)
        self.forward = threading.local()  # two pipelines may share a transformer
        self.key = operators.register(self)
        for handle in self.handles:
            handle[0] = self.key

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("forward", "model")}
        return {**state, "transformer": self.transformer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(state["transformer"])

    def replicates_text(self) -> bool:
        return self.supplies_plan and ulysses.context_parallel_of(self.transformer()) is not None

    def shards(self) -> tuple[list[int], int]:
        """Each rank's count of this forward's video tokens, and this rank; no counts without context parallelism."""
        context = ulysses.context_parallel_of(self.transformer())
        if context is None:
            return [], 0
        return ulysses.shard_sizes(math.prod(self.forward.grid), context.ulysses_degree), context._ulysses_local_rank

    def count_bypass(self, reason: Reason) -> None:
        """For dense calls that never reach the operator. A compiled graph cannot count them."""
        if torch.compiler.is_compiling():
            _warn_while_tracing(self.key, reason.value)
        else:
            self.router.count_dense(reason)

    def read_layouts(self, inputs: Inputs) -> list[SampleLayout]:
        if not self.experts_checked:
            self.experts_checked = True
            _warn_of_dense_experts(self.transformer())
        return read_layouts(self.model, self.transformer().config, inputs)

    def attend(
        self,
        layer: int,
        samples: list[SampleLayout],
        qkv: tuple[Tensor, Tensor, Tensor],
        mask: Tensor | None,
        scale: float | None,
        dense_backend: str,
    ) -> Tensor:
        dense_above = self.model.dense_above_for(self.transformer().config)
        dense = functools.partial(attend_densely, scale=scale, backend=dense_backend)

        def route(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            call = Call(q, k, v, mask, q.shape[3] ** -0.5 if scale is None else scale, layer, samples)
            return self.router.attend(call, dense_above, dense)

        if self.replicates_text():
            ranks = ulysses.context_parallel_of(self.transformer()).ulysses_degree
            return ulysses.attend_with_replicated_text(route, ranks, samples, *qkv)
        return route(*qkv, mask)


@torch.compiler.assume_constant_result  # so that it runs while tracing, instead of breaking the graph
def _warn_while_tracing(key: int, reason: str) -> None:
    operators.SERVERS[key].router.warn_once(Reason(reason))


def _warn_of_dense_experts(transformer: nn.Module) -> None:
    for name, expert in fellow_experts(transformer).items():
        if ATTACHMENT not in vars(expert):
            message = f"sparsevid: pipe.{name} runs dense. Call sparsevid.enable(pipe) to speed up every expert."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
