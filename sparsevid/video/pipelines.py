"""A pipeline's transformers, and a transformer's pipelines."""

import gc
from collections.abc import Iterator
from typing import Any

from diffusers.configuration_utils import ConfigMixin
from torch import nn


def transformers_of(pipe: Any) -> dict[str, Any]:
    return {
        name: uncompiled(component)
        for name, component in vars(pipe).items()
        if name.startswith("transformer") and isinstance(component, nn.Module)
    }


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def fellow_experts(transformer: nn.Module) -> dict[str, nn.Module]:
    """The other transformers of any pipeline, classic or modular, that holds this one.

    The one-liner never sees a pipeline. But every instance refers to its class, so the collector can list them.
    """
    classes = tuple(cls for cls in _subclasses(ConfigMixin) if hasattr(cls, "components"))
    pipes = [holder for holder in gc.get_referrers(*classes) if type(holder) in classes]
    teams = [experts for experts in map(transformers_of, pipes) if transformer in experts.values()]
    return {name: expert for experts in teams for name, expert in experts.items() if expert is not transformer}


def _subclasses(cls: type[object]) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
