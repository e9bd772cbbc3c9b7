"""What must stay the same for two results to be comparable."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline

from ..generation.loading import model_source
from ..recipes.options import FILE_NAMES, Generation

_PIECES, _PIECE_BYTES = 256, 2**16


def identity_of(generation: Generation, device: torch.device) -> dict[str, Any]:
    """Files count by their content, so that a model may move but not change."""
    source = model_source(generation)
    identity = {
        **vars(generation),
        "model": fingerprint(Path(source if Path(source).is_dir() else DiffusionPipeline.download(source))),
        "device": device.type
        if device.type in ("cpu", "mps")
        else torch.get_device_module(device).get_device_name(device),
    }
    identity |= {name: _by_content(identity[name]) for name in FILE_NAMES if identity[name]}
    if generation.lora:
        identity["lora"] = " ".join(str(lora._replace(source=_by_content(lora.source))) for lora in generation.lora)
    return json.loads(json.dumps(identity))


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
