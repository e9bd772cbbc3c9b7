"""Loads a model, and places it on its device."""

import warnings
from typing import Any

import torch
from diffusers.hooks import apply_group_offloading

from ..ops.devices import find_dtype
from ..recipes.options import Generation
from . import modular
from .blueprint import Blueprint
from .loras import load_loras
from .noise_levels import set_noise_levels
from .speed import set_attention_backend

# By the start of the pipeline's name: these are published with Wan's VAE in fp32.
_WIDE_VAE = ("Wan", "SkyReels", "ChronoEdit", "Helios", "PAN2")


def load_pipeline(blueprint: Blueprint, generation: Generation, device: torch.device) -> Any:
    if generation.offload != "none" and device.type == "cpu":
        raise ValueError("offload moves weights from an accelerator to the CPU, and the device is the CPU")
    dtype = find_dtype(generation.dtype, device)
    wide_vae = {"vae": torch.float32} if blueprint.name.startswith(_WIDE_VAE) else {}
    with warnings.catch_warnings():
        # Older releases of diffusers pass over the new name, `dtype`, and would load fp32.
        warnings.filterwarnings("ignore", "`torch_dtype` is deprecated", FutureWarning)
        if blueprint.is_modular:
            pipe = modular.load(blueprint.source, dict.fromkeys(blueprint.classes, dtype) | wide_vae)
        else:
            pipe = blueprint.pipeline_class.from_pretrained(
                blueprint.source, torch_dtype={"default": dtype, **wide_vae}
            )
    if generation.lora is not None:
        load_loras(pipe, generation.lora)
    set_noise_levels(pipe, generation)
    if generation.attention_backend is not None:
        set_attention_backend(pipe, generation.attention_backend)
    if hasattr(pipe.vae, "use_tiling"):
        pipe.vae.enable_tiling()  # or decoding runs out of memory, after all the steps
    if blueprint.is_modular and generation.offload == "model":
        modular.offload_models(pipe, device)
    else:
        _place(pipe, generation.offload, device)
    return pipe


def _place(pipe: Any, offload: str, device: torch.device) -> None:
    if offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif offload == "sequential":
        pipe.enable_sequential_cpu_offload(device=device)
    elif offload == "group":
        for component in pipe.components.values():
            if isinstance(component, torch.nn.Module):
                apply_group_offloading(component, onload_device=device, offload_type="leaf_level")
    else:
        pipe.to(device)
