"""Tells the user when part of a pipeline runs dense without their having asked for it."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import nn


def transformers_of(pipe: DiffusionPipeline) -> dict[str, Any]:
    return {
        name: uncompiled(component)
        for name, component in pipe.components.items()
        if name.startswith("transformer") and isinstance(component, nn.Module)
    }


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


@torch.compiler.assume_constant_result  # so that it runs while tracing, instead of breaking the graph
def warn_of_replaced_layers(replaced: int, layers: int) -> None:
    warnings.warn(
        f"sparsevid: {replaced} of {layers} attention layers were given another processor, and run dense. "
        "CogVideoX's fuse_qkv_projections() does this. Call sparsevid.enable again, or sparsevid.disable "
        "if it was meant.",
        RuntimeWarning,
        stacklevel=1,
    )


def warn_of_dense_experts(is_attached: Callable[[nn.Module], bool]) -> None:
    """The one-liner sees a transformer and never its pipeline, which only the call stack shows."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name == "__call__" and isinstance(pipe := frame.f_locals.get("self"), DiffusionPipeline):
            for name, transformer in transformers_of(pipe).items():
                if not is_attached(transformer):
                    warnings.warn(
                        f"sparsevid: pipe.{name} runs dense. Call sparsevid.enable(pipe) to speed up every expert.",
                        RuntimeWarning,
                        stacklevel=1,
                    )
            return
