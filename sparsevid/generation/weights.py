"""Weights from other files than the model's own: transformers in one file, and LoRAs."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..hosts.diffusers.adapter import transformers_of
from ..recipes.recipe import EXPERTS, Generation, Lora, is_url, without_secrets
from .pipeline_spec import PipelineSpec

_WEIGHT_SCALES = ("scale_weight", "weight_scale")
_UNUSED = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")


def transformer_files(spec: PipelineSpec, generation: Generation) -> dict[str, str]:
    """By the names of the components that they replace."""
    files = {spec.first_transformer: generation.transformer, "transformer_2": generation.transformer_2}
    for source in filter(None, files.values()):
        if is_url(source) or not source.lower().endswith((".gguf", ".safetensors")):
            raise ValueError(
                "a transformer is a .gguf or .safetensors file, here or as owner/name/path on the hub, "
                f"not {without_secrets(source)!r}"
            )
        if generation.fp8 and source.lower().endswith(".gguf"):
            raise ValueError(f"{source} is quantised already, so it takes no --fp8")
    return {name: source for name, source in files.items() if source}


def load_transformer(spec: PipelineSpec, name: str, source: str, dtype: torch.dtype) -> Any:
    """With the model's own config, since diffusers takes a Wan 2.2 file for Wan 2.1."""
    model_class, (place, options) = getattr(diffusers, spec.classes[name]), _location(source, "the transformer")
    if not options:
        raise ValueError(f"the transformer {source!r} is no file, here or as owner/name/path on the hub")
    if not hasattr(model_class, "from_single_file"):
        raise ValueError(f"diffusers cannot load a {model_class.__name__} from the one file {source}")
    is_local = (file := Path(source).expanduser()).is_file()
    file = file if is_local else Path(hf_hub_download(place, options["weight_name"]))
    keywords = {"config": spec.source, "subfolder": name, "torch_dtype": dtype}
    try:
        if source.lower().endswith(".gguf"):
            quantised = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
            model = model_class.from_single_file(str(file), quantization_config=quantised, **keywords)
        else:
            model = model_class.from_single_file(_with_scales_applied(load_file(file), dtype), **keywords)
    except (ValueError, KeyError, OSError, SafetensorError) as error:
        raise ValueError(f"{source} cannot be loaded as the {name} of {spec.source}: {error}") from error
    except NotImplementedError as error:  # diffusers found no data for some weights
        raise ValueError(f"{source} is not a {name} for {spec.source}: it lacks some of its weights") from error
    return model


def _with_scales_applied(weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """ComfyUI's scaled fp8 files hold a factor for each weight, which diffusers would pass over."""
    for key in list(weights):
        layer, _, kind = key.rpartition(".")
        if kind in _WEIGHT_SCALES:
            scale, weight = weights.pop(key), weights[f"{layer}.weight"]
            if not weight.is_floating_point() or scale.numel() not in (1, len(weight)):
                raise ValueError(f"it is quantised as {weight.dtype} in blocks; use a GGUF, fp8 or 16-bit file")
            weights[f"{layer}.weight"] = (weight.float() * scale.float().reshape(-1, *[1] * (weight.ndim - 1))).to(
                dtype
            )
        elif kind in _UNUSED:
            del weights[key]
    return weights


def load_loras(pipe: Any, loras: tuple[Lora, ...]) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise ValueError(f"{type(pipe).__name__} does not take --lora")
    experts = transformers_of(pipe)
    scales: dict[str, dict[str, float]] = {name: {} for name in experts}
    for number, lora in enumerate(loras):
        if lora.expert and len(experts) == 1:
            raise ValueError(f"{lora} names an expert, and this model has only one transformer")
        source, options = _location(lora.source, "the LoRA", "; write SOURCE[:SCALE][@high or @low]")
        for name in [EXPERTS[lora.expert]] if lora.expert else experts:
            adapter, second = f"lora{number}_{name}", {f"load_into_{name}": True} if name != "transformer" else {}
            pipe.load_lora_weights(source, adapter_name=adapter, **options, **second)
            if adapter not in getattr(experts[name], "peft_config", ()):
                raise ValueError(f"{lora.source} holds no LoRA weights for {type(pipe).__name__}")
            scales[name][adapter] = lora.scale
    for name, chosen in scales.items():
        if chosen:
            experts[name].set_adapters(list(chosen), list(chosen.values()))


def _location(source: str, what: str, hint: str = "") -> tuple[str, dict[str, str]]:
    """A file or folder, a hub id, or `owner/name/path` for one file on the hub."""
    path, parts = Path(source).expanduser(), source.split("/")
    if path.is_file():
        return str(path.parent), {"weight_name": path.name}
    if path.is_dir():
        return str(path), {}
    if source.startswith((".", "/", "~")) or is_url(source) or len(parts) < 2:
        raise ValueError(f"{what} {without_secrets(source)!r} is no file, folder or hub id{hint}")
    return "/".join(parts[:2]), {"weight_name": "/".join(parts[2:])} if parts[2:] else {}
