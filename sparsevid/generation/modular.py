"""diffusers' modular pipelines: which of their blocks run, what those take, and loading only what they need."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers import ComponentsManager, ModularPipeline

from ..recipes.options import Generation

_INPUT_OF = {"image": "image", "last_image": "last_image", "reference": "references"}


def blocks_for(source: str, generation: Generation) -> Any:
    """The inputs choose the blocks. MiniMax H3 has a transformer of its own for references."""
    blocks = ModularPipeline.from_pretrained(source, trust_remote_code=False).blocks
    given = {name: True for option, name in _INPUT_OF.items() if getattr(generation, option) is not None}
    return blocks.get_execution_blocks(prompt=True, **given)


def block_classes(blocks: Any) -> Iterator[type]:
    for block in blocks.sub_blocks.values():
        yield type(block)
        yield from block_classes(block)


def call_parameters(blocks: Any) -> dict[str, inspect.Parameter]:
    def default(given: Any) -> Any:
        return inspect.Parameter.empty if given.required and given.default is None else given.default

    named = (given for given in blocks.inputs if given.name)
    return {x.name: inspect.Parameter(x.name, inspect.Parameter.KEYWORD_ONLY, default=default(x)) for x in named}


def load(source: str, dtypes: Mapping[str, torch.dtype]) -> Any:
    """The components that `dtypes` names. Not by `load_components`, which only logs a failure, and goes on."""
    pipe = ModularPipeline.from_pretrained(source, trust_remote_code=False)
    if getattr(pipe, "requires_safety_checker", False):  # first, as it is a package of its own
        pipe.enable_safety_checker()
    pipe.update_components(**{name: pipe.get_component_spec(name).load(dtype=dtype) for name, dtype in dtypes.items()})
    return pipe


def offload_models(pipe: Any, device: torch.device) -> None:
    manager = ComponentsManager()
    for name, component in pipe.components.items():
        if isinstance(component, torch.nn.Module):
            manager.add(name, component)
    manager.enable_auto_cpu_offload(device=device)
