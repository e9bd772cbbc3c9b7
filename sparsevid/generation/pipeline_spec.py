"""Finds a model, and checks from its index alone that it can do what is asked, before its weights download."""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.utils import is_torchvision_available

from ..models.catalogue import model_of, pipeline_facts
from ..models.facts import Pipeline
from ..recipes.recipe import Generation
from .caches import check_cache
from .demo import DEMO_MODEL
from .speedups import check_attention_backend

_INPUT_OF = {"image": "image", "last_image": "last_image", "reference": "references"}


@dataclass(frozen=True)
class PipelineSpec:
    source: str  # a folder or a hub id
    pipeline_class: Any
    parameters: Mapping[str, inspect.Parameter]  # of its call
    classes: Mapping[str, str]  # of the components that are to be loaded, by their names
    has_guider: bool

    @property
    def name(self) -> str:
        return self.pipeline_class.__name__

    @property
    def facts(self) -> Pipeline:
        return pipeline_facts(self.name)

    @property
    def first_transformer(self) -> str:
        return min(name for name in self.classes if name.startswith("transformer"))

    @property
    def is_modular(self) -> bool:
        return issubclass(self.pipeline_class, ModularPipeline)


def find_spec(generation: Generation) -> PipelineSpec:
    source = _model_source(generation)
    index = _read_index(source)
    name, classes = index["_class_name"], _component_classes(index)
    transformers = [kind for key, kind in classes.items() if key.startswith("transformer")]
    if not transformers or not all(hasattr(diffusers, str(part)) for part in (name, *transformers)):
        raise ValueError(f"{generation.model} is a {name}, which has no video transformer that diffusers knows")
    for transformer in transformers:
        model_of(getattr(diffusers, transformer))
    if needed := pipeline_facts(name).python_only:
        raise ValueError(f"{name} needs {needed}, which this command cannot give: use sparsevid.enable(pipe)")
    if not is_torchvision_available() and _needs_torchvision(source, name, classes):
        raise ImportError(f"{name} needs torchvision: pip install 'sparsevid[vision]'")
    for flag, value in (("--guidance-2", generation.guidance_2), ("--transformer-2", generation.transformer_2)):
        if value is not None and "transformer_2" not in classes:
            raise ValueError(f"{flag} is for a second expert, and this model has only one transformer")
    if generation.attention_backend is not None:
        check_attention_backend(generation.attention_backend)
    is_modular = issubclass(getattr(diffusers, name), ModularPipeline)
    return (_modular if is_modular else _classic)(source, index, generation)


def _classic(source: str, index: dict[str, Any], generation: Generation) -> PipelineSpec:
    name, classes = index["_class_name"], _component_classes(index)
    if generation.image is not None:
        name = "WanImageToVideoPipeline" if index.get("expand_timesteps") else pipeline_facts(name).for_image or name
    if generation.video is not None:
        if "transformer_2" in classes or index.get("expand_timesteps"):
            raise ValueError("diffusers has no video-to-video pipeline for Wan 2.2, so it does not take --video")
        name = pipeline_facts(name).for_video or name
    pipeline_class = getattr(diffusers, name)
    if generation.cache is not None:
        check_cache(generation.cache, name, [pipeline_class])
    has_guider = "guider" in inspect.signature(pipeline_class.__init__).parameters
    return PipelineSpec(
        source, pipeline_class, inspect.signature(pipeline_class.__call__).parameters, classes, has_guider
    )


def _modular(source: str, index: dict[str, Any], generation: Generation) -> PipelineSpec:
    name = index["_class_name"]
    if generation.offload == "sequential":
        raise ValueError(f"{name} is modular, and has no sequential offload: use --offload group")
    blocks = blocks_for(source, generation)
    if generation.cache is not None:
        check_cache(generation.cache, name, block_classes(blocks))
    used = {spec.name for spec in blocks.expected_components}
    classes = {key: kind for key, kind in _component_classes(index).items() if key in used}
    if missing := [key for key in used if key.startswith("transformer") and key not in classes]:
        raise ValueError(f"{generation.model} has no {missing[0]}, which these inputs need")
    return PipelineSpec(source, getattr(diffusers, name), call_parameters(blocks), classes, "guider" in used)


def _model_source(generation: Generation) -> str:
    if generation.model is None:
        return str(DEMO_MODEL)
    folder = Path(generation.model).expanduser()
    if any((folder / kind.config_name).is_file() for kind in (DiffusionPipeline, ModularPipeline)):
        return str(folder)
    if folder.exists():
        raise ValueError(f"{folder} is not a diffusers pipeline: it holds no model_index.json, modular or not")
    if generation.model.startswith((".", "/", "~")) or generation.model.count("/") != 1:
        raise ValueError(f"the model {generation.model!r} is neither a folder nor a hub id of the form owner/name")
    return generation.model


def _read_index(source: str) -> dict[str, Any]:
    """The classic pipeline's, where a model has both."""
    try:
        classic = DiffusionPipeline.load_config(source)
    except OSError as error:
        if (index := _modular_index(source)) is None:
            raise error from None
        return index
    is_classic = issubclass(getattr(diffusers, str(classic.get("_class_name")), object), DiffusionPipeline)
    return classic if is_classic else _modular_index(source) or classic


def _modular_index(source: str) -> dict[str, Any] | None:
    try:
        return ModularPipeline.load_config(source)
    except OSError:
        return None


def _component_classes(index: dict[str, Any]) -> dict[str, str]:
    """A modular index has a third item, which says where each lies."""
    entries = {key: entry for key, entry in index.items() if isinstance(entry, list) and len(entry) in (2, 3)}
    classes = {}
    for key, (_, kind, *rest) in entries.items():
        if rest and isinstance(rest[0], dict):
            is_stored = rest[0].get("pretrained_model_name_or_path") or rest[0].get("repo")
            kind = (rest[0].get("type_hint") or [None, kind])[1] if is_stored else None
        if isinstance(kind, str):
            classes[key] = kind
    return classes


def _needs_torchvision(source: str, name: str, classes: Mapping[str, str]) -> bool:
    """The Qwen-VL processors hold a video processor, which does."""
    if key := pipeline_facts(name).needs_torchvision_if:
        config = getattr(diffusers, classes["transformer"]).load_config(source, subfolder="transformer")
        return bool(config.get(key, True))
    return any(re.fullmatch(r"Qwen.*VLProcessor", name) for name in classes.values())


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
