"""The shape of the model that `bench model` times, and the size of its video."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import diffusers

from ..generation.pipeline_spec import find_spec
from ..models.catalogue import FAMILIES, checkpoint_facts
from ..models.facts import Architecture
from ..recipes.config_files import read_config, with_published_values
from ..recipes.presets import preset_names
from ..recipes.recipe import Generation

SIZE_ARGUMENTS = {"height": "height", "width": "width", "frames": "num_frames", "steps": "num_inference_steps"}
# These shape a transformer's blocks. Its other keys shape its inputs, which stay those that we know how to make.
_OF_BLOCKS = re.compile(
    r"num_(attention_)?heads|.*head_dim|ffn?_dim|mlp_ratio|model_dim|.*axes_dims?|cross_attention_dim"
)


def architecture_of(model: str | None) -> Architecture:
    """A folder's own files come before what its name suggests."""
    known = checkpoint_facts(model).architecture
    if model is None:
        raise ValueError("the shape of the demo model is not known: give a preset, or --model")
    return known if known and not Path(model).expanduser().is_dir() else _from_files(model)


def _from_files(model: str) -> Architecture:
    spec = find_spec(Generation(model=model))
    name = spec.first_transformer
    config = getattr(diffusers, spec.classes[name]).load_config(spec.source, subfolder=name)
    known = (checkpoint.architecture for family in FAMILIES for checkpoint in family.checkpoints.values())
    kin = [each for each in known if each and f"{each.transformer}Transformer3DModel" == spec.classes[name]]
    if not kin:
        raise ValueError(f"`bench model` cannot make inputs for a {spec.classes[name]}: use `generate --compare`")
    like = next((each for each in kin if each.config.get("out_channels") == config.get("out_channels")), kin[0])
    return dataclasses.replace(
        like,
        stacks={stack: (key, config.get(key, count)) for stack, (key, count) in like.stacks.items()},
        config=like.config | {key: value for key, value in config.items() if _OF_BLOCKS.fullmatch(key)},
        stride=(like.stride[0], _pixels_per_token(spec, config) or like.stride[1]),
    )


def _pixels_per_token(spec: Any, config: dict[str, Any]) -> int | None:
    vae = getattr(diffusers, spec.classes["vae"]).load_config(spec.source, subfolder="vae")
    pixels, patch = vae.get("spatial_compression_ratio") or vae.get("scale_factor_spatial"), config.get("patch_size")
    return pixels and patch and pixels * (patch if isinstance(patch, int) else patch[-1])


def with_size(generation: Generation) -> Generation:
    """What is not given comes from the model's preset, or else from its pipeline's defaults."""
    generation = with_published_values(generation)
    missing = [name for name in SIZE_ARGUMENTS if getattr(generation, name) is None]
    if not missing or generation.model is None:
        return generation
    found = next(
        (preset for preset in map(read_config, preset_names()) if preset.get("model") == generation.model), None
    )
    if found is None:
        defaults = {name: each.default for name, each in find_spec(Generation(generation.model)).parameters.items()}
        found = {name: defaults.get(SIZE_ARGUMENTS[name]) for name in missing}
    if unknown := [name for name in missing if found[name] in (None, inspect.Parameter.empty)]:
        raise ValueError(f"{generation.model} has no default for its size: give --{', --'.join(unknown)}")
    return dataclasses.replace(generation, **{name: found[name] for name in missing})
