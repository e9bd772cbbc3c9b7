"""Everything that sparsevid adds to one transformer, and its removal."""

import functools
import inspect
import re
import threading
from typing import Any

import torch
from torch import Tensor, nn

from . import parallel
from .layer import SparseLayer, wrap
from .layout import SampleLayout, read_layouts
from .model import Inputs
from .notices import warn_of_dense_experts, warn_of_replaced_layers
from .operators import new_handles, read_layout
from .route import Call, Router
from .table import model_of

_ATTRIBUTE = "_sparsevid_attachment"


def attachment_of(transformer: nn.Module) -> "Attachment | None":
    return vars(transformer).get(_ATTRIBUTE)


def attach(transformer: nn.Module, router: Router) -> None:
    """Replaces any earlier attachment. On an error, the transformer is left as it was."""
    modules = attention_modules(transformer)
    if earlier := attachment_of(transformer):
        earlier.remove()
    setattr(transformer, _ATTRIBUTE, Attachment(transformer, modules, router))


def detach(transformer: nn.Module) -> None:
    attachment = attachment_of(transformer)
    if attachment and attachment.replicates_text():
        # The shards only fit together through our layers, so those stay, and run dense.
        attachment.router = Router(attachment.router.settings.updated({"sparsity": 0}))
    elif attachment:
        attachment.remove()


def attention_modules(transformer: nn.Module) -> list[Any]:
    """The video self-attention modules. Raises ValueError if sparsevid cannot run on this transformer."""
    pattern = model_of(type(transformer)).attention
    parallel.check_parallel_config(getattr(transformer, "_parallel_config", None))
    named = ((name.replace("._orig_mod", ""), module) for name, module in transformer.named_modules())
    modules = [module for name, module in named if re.fullmatch(pattern, name) and hasattr(module, "processor")]
    if not modules:
        raise ValueError(f"{type(transformer).__name__} has no attention module whose name matches {pattern!r}")
    if trained := [module.processor for module in modules if isinstance(module.processor, nn.Module)]:
        raise ValueError(f"sparsevid cannot wrap {type(trained[0]).__name__}, a processor with weights of its own")
    return modules


class Attachment:
    def __init__(self, transformer: Any, modules: list[Any], router: Router) -> None:
        self.transformer, self.modules, self.router = transformer, modules, router
        self.model, self.experts_checked = model_of(type(transformer)), False
        self.argument_names = list(inspect.signature(type(transformer).forward).parameters)[1:]
        self.layers = [wrap(_unwrapped(module.processor), self) for module in modules]
        for module, layer in zip(modules, self.layers, strict=True):
            module.processor = layer
        self.hooks = [
            transformer.register_forward_pre_hook(self.before_forward, with_kwargs=True),
            transformer.register_forward_hook(self.after_forward, always_call=True),
        ]
        self.supplies_plan = self.model.shards_video_only and transformer._cp_plan is None
        if self.supplies_plan:
            transformer._cp_plan = parallel.VIDEO_ONLY_PLAN
        self.hooks += parallel.ShardHooks(self).register()
        self._register()

    def _register(self) -> None:
        self.this_thread = threading.local()  # two pipelines may share a transformer
        self.handles = new_handles(self, len(self.modules))
        for layer, handle in zip(self.layers, self.handles, strict=True):
            layer.handle = handle

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("this_thread", "handles", "model")}
        return {**state, "transformer_class": type(self.transformer)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model = model_of(state.pop("transformer_class"))
        vars(self).update(state)
        self._register()

    def remove(self) -> None:
        for module in self.modules:
            module.processor = _unwrapped(module.processor)
        for hook in self.hooks:
            hook.remove()
        if self.supplies_plan:
            del self.transformer._cp_plan
        delattr(self.transformer, _ATTRIBUTE)

    def replicates_text(self) -> bool:
        return self.supplies_plan and parallel.context_parallel_of(self.transformer) is not None

    def before_forward(self, transformer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if replaced := sum(
            module.processor is not layer for module, layer in zip(self.modules, self.layers, strict=True)
        ):
            if self.replicates_text():
                raise RuntimeError("this model's context parallelism needs sparsevid's processors: enable it again")
            warn_of_replaced_layers(replaced, len(self.modules))
        given = {**dict(zip(self.argument_names, args, strict=False)), **kwargs}
        tensors = {"hidden_states": given["hidden_states"]}
        tensors.update({name: value for name, value in given.items() if isinstance(value, Tensor)})
        numbers = {
            name: value for name, value in given.items() if isinstance(value, int) and not isinstance(value, bool)
        }
        names, values = " ".join([*tensors, *numbers]), [value.detach() for value in tensors.values()]
        self.this_thread.layout = read_layout(self.handles[0], names, values, list(numbers.values()))
        if parallel.context_parallel_of(transformer):
            self.this_thread.grid = self.model.grid(transformer.config, {**tensors, **numbers})

    def after_forward(self, transformer: nn.Module, args: Any, output: Any) -> None:
        self.this_thread.layout = None

    def count_bypass(self, reason: str) -> None:
        """For dense calls that never reach the operator. A compiled graph cannot count them."""
        if not torch.compiler.is_compiling():
            self.router.stats.count_dense(reason)

    def read_layouts(self, inputs: Inputs) -> list[SampleLayout]:
        if not self.experts_checked:
            self.experts_checked = True
            warn_of_dense_experts(lambda transformer: attachment_of(transformer) is not None)
        return read_layouts(self.model, self.transformer.config, inputs)

    def attend(
        self,
        layer: int,
        samples: list[SampleLayout],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float | None,
    ) -> Tensor:
        threshold = self.model.dense_above
        dense_above = threshold(self.transformer.config) if callable(threshold) else threshold
        dense = functools.partial(self.layers[layer].dense, scale=scale)

        def route(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            call = Call(q, k, v, mask, q.shape[3] ** -0.5 if scale is None else scale, layer, samples)
            return self.router.attend(call, dense_above, dense)

        if self.replicates_text():
            ranks = parallel.context_parallel_of(self.transformer).ulysses_degree
            return parallel.attend_with_replicated_text(route, ranks, samples, q, k, v)
        return route(q, k, v, mask)


def _unwrapped(processor: Any) -> Any:
    return processor.stock if isinstance(processor, SparseLayer) else processor
