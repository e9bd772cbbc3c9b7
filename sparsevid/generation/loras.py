"""Loads LoRAs into a pipeline's experts."""

from pathlib import Path
from typing import Any

from ..recipes.lora import EXPERTS, Lora
from ..video.pipelines import transformers_of


def load_loras(pipe: Any, loras: tuple[Lora, ...]) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise ValueError(f"{type(pipe).__name__} does not take --lora")
    experts = transformers_of(pipe)
    scales: dict[str, dict[str, float]] = {name: {} for name in experts}
    for number, lora in enumerate(loras):
        if lora.expert and len(experts) == 1:
            raise ValueError(f"{lora} names an expert, and this model has only one transformer")
        source, options = _location(lora.source)
        for name in [EXPERTS[lora.expert]] if lora.expert else experts:
            adapter, second = f"lora{number}_{name}", {f"load_into_{name}": True} if name != "transformer" else {}
            pipe.load_lora_weights(source, adapter_name=adapter, **options, **second)
            if adapter not in getattr(experts[name], "peft_config", ()):
                raise ValueError(f"{lora.source} holds no LoRA weights for {type(pipe).__name__}")
            scales[name][adapter] = lora.scale
    for name, chosen in scales.items():
        if chosen:
            experts[name].set_adapters(list(chosen), list(chosen.values()))


def _location(source: str) -> tuple[str, dict[str, str]]:
    """A file or folder, a hub id, or `owner/name/path` for one file on the hub."""
    path, parts = Path(source).expanduser(), source.split("/")
    if path.is_file():
        return str(path.parent), {"weight_name": path.name}
    if path.is_dir():
        return str(path), {}
    if source.startswith((".", "/", "~")) or len(parts) < 2:
        raise ValueError(f"the LoRA {source!r} is no file, folder or hub id; write SOURCE[:SCALE][@high or @low]")
    return "/".join(parts[:2]), {"weight_name": "/".join(parts[2:])} if parts[2:] else {}
