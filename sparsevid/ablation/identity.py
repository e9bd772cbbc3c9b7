"""What must stay the same for two results to be comparable."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from huggingface_hub import snapshot_download

from ..generation.blueprint import Blueprint
from ..recipes.options import FILE_NAMES, Generation

_PIECES, _PIECE_BYTES = 256, 2**16


def identity_of(blueprint: Blueprint, generation: Generation, device: torch.device) -> dict[str, Any]:
    """Files count by their content, so that a model may move but not change."""
    identity = {
        **vars(generation),
        "model": fingerprint(_folder_of(blueprint)),
        "device": device.type
        if device.type in ("cpu", "mps")
        else torch.get_device_module(device).get_device_name(device),
    }
    identity |= {name: _by_content(identity[name]) for name in FILE_NAMES if identity[name]}
    if generation.reference:
        identity["reference"] = list(map(_by_content, generation.reference))
    if generation.lora:
        identity["lora"] = " ".join(str(lora._replace(source=_by_content(lora.source))) for lora in generation.lora)
    return json.loads(json.dumps(identity))


def _folder_of(blueprint: Blueprint) -> Path:
    if Path(blueprint.source).is_dir():
        return Path(blueprint.source)
    if not blueprint.is_modular:
        return Path(DiffusionPipeline.download(blueprint.source))
    needed = [blueprint.pipeline_class.config_name, *(f"{name}/*" for name in blueprint.classes)]
    return Path(snapshot_download(blueprint.source, allow_patterns=needed))


def _by_content(source: str) -> str:
    return fingerprint(Path(source)) if Path(source).exists() else source


def fingerprint(path: Path) -> str:
    """Of the files' names, sizes and content. Large files are sampled, since weights run to tens of gigabytes."""
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        name = file.relative_to(path)
        if file.is_file() and not any(part.startswith(".") for part in name.parts):
            size = file.stat().st_size
            digest.update(f"{name.as_posix()} {size}".encode())
            with file.open("rb") as stream:
                for offset in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
                    stream.seek(offset)
                    digest.update(stream.read(_PIECE_BYTES))
    return digest.hexdigest()[:16]
