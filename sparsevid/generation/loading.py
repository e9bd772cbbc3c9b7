"""Finds a model, checks that it can do what is asked, and loads it."""

import re
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from diffusers.hooks import apply_group_offloading
from diffusers.utils import is_torchvision_available

from ..ops.devices import find_dtype
from ..recipes.options import Generation
from ..video.table import model_of
from .demo import DEMO_MODEL
from .loras import load_loras
from .noise_levels import set_noise_levels
from .speed import check_attention_backend, check_cache, set_attention_backend

# These checkpoints name their text-to-video pipeline, and can start from an image too.
_IMAGE_PIPELINES = {"LTXPipeline": "LTXImageToVideoPipeline", "LTX2Pipeline": "LTX2ImageToVideoPipeline"}
_VIDEO_PIPELINES = {"WanPipeline": "WanVideoToVideoPipeline", "CogVideoXPipeline": "CogVideoXVideoToVideoPipeline"}


def model_source(generation: Generation) -> str:
    """A folder or a hub id."""
    if generation.model is None:
        return str(DEMO_MODEL)
    folder = Path(generation.model).expanduser()
    if (folder / "model_index.json").is_file():
        return str(folder)
    if folder.exists():
        raise ValueError(f"{folder} is not a diffusers pipeline: it holds no model_index.json")
    if generation.model.startswith((".", "/", "~")) or generation.model.count("/") != 1:
        raise ValueError(f"the model {generation.model!r} is neither a folder nor a hub id of the form owner/name")
    return generation.model


def find_pipeline_class(generation: Generation) -> Any:
    """Reads the model's index alone, so that an unsupported model is refused before its weights download."""
    index = DiffusionPipeline.load_config(model_source(generation))
    name = index["_class_name"]
    transformers = [entry[1] for key, entry in index.items() if key.startswith("transformer") and entry[1]]
    if not transformers or not all(hasattr(diffusers, str(part)) for part in (name, *transformers)):
        raise ValueError(f"{generation.model} is a {name}, which has no video transformer that diffusers knows")
    for transformer in transformers:
        model_of(getattr(diffusers, transformer))
    if not is_torchvision_available() and _needs_torchvision(model_source(generation), index):
        raise ImportError(f"{name} needs torchvision: pip install 'sparsevid[vision]'")
    if generation.image is not None:
        name = "WanImageToVideoPipeline" if index.get("expand_timesteps") else _IMAGE_PIPELINES.get(name, name)
    if generation.video is not None:
        if len(transformers) > 1 or index.get("expand_timesteps"):
            raise ValueError("diffusers has no video-to-video pipeline for Wan 2.2, so it does not take --video")
        name = _VIDEO_PIPELINES.get(name, name)
    if generation.guidance_2 is not None and len(transformers) < 2:
        raise ValueError("--guidance-2 is for a second expert, and this model has only one transformer")
    if generation.cache is not None:
        check_cache(getattr(diffusers, name))
    if generation.attention_backend is not None:
        check_attention_backend(generation.attention_backend)
    return getattr(diffusers, name)


def _needs_torchvision(source: str, index: dict[str, Any]) -> bool:
    """Cosmos resizes its padding mask with it, and the Qwen-VL processors hold a video processor."""
    classes = {key: str(entry[1]) for key, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    if classes.get("transformer") == "CosmosTransformer3DModel":
        config = diffusers.CosmosTransformer3DModel.load_config(source, subfolder="transformer")
        return bool(config.get("concat_padding_mask", True))
    return any(re.fullmatch(r"Qwen.*VLProcessor", name) for name in classes.values())


def load_pipeline(pipeline_class: Any, generation: Generation, device: torch.device) -> Any:
    if generation.offload != "none" and device.type == "cpu":
        raise ValueError("offload moves weights from an accelerator to the CPU, and the device is the CPU")
    dtype = find_dtype(generation.dtype, device)
    # Wan's VAE is published for fp32.
    wide_vae = {"vae": torch.float32} if pipeline_class.__name__.startswith(("Wan", "SkyReels")) else {}
    with warnings.catch_warnings():
        # Older releases of diffusers pass over the new name, `dtype`, and would load fp32.
        warnings.filterwarnings("ignore", "`torch_dtype` is deprecated", FutureWarning)
        pipe = pipeline_class.from_pretrained(model_source(generation), torch_dtype={"default": dtype, **wide_vae})
    if generation.lora is not None:
        load_loras(pipe, generation.lora)
    set_noise_levels(pipe, generation)
    if generation.attention_backend is not None:
        set_attention_backend(pipe, generation.attention_backend)
    if hasattr(pipe.vae, "use_tiling"):
        pipe.vae.enable_tiling()  # or decoding runs out of memory, after all the steps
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
