"""Input images and videos, and the size that keeps their shape."""

import importlib
import math
from typing import Any

import numpy as np
from diffusers.utils import load_image, load_video
from PIL import Image

_REFERENCE_SUFFIXES = {
    "Image": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"),
    "Video": (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif"),
    "Audio": (".wav", ".mp3", ".flac", ".m4a", ".aac", ".ogg", ".opus"),
}
SIZE_STEP = 32  # every supported model takes multiples of this


def read_image(source: str) -> Image.Image:
    return load_image(source, convert_method=_to_rgb)


def read_video(source: str) -> list[Image.Image]:
    return [frame.convert("RGB") for frame in load_video(source)]


def read_references(pipeline_class: type, sources: tuple[str, ...]) -> list[Any]:
    """As the pipeline's own classes, which keep each file's frame rate and sound."""
    package = importlib.import_module(pipeline_class.__module__.rpartition(".")[0])
    references = []
    for source in sources:
        kind = next((kind for kind, ends in _REFERENCE_SUFFIXES.items() if source.lower().endswith(ends)), None)
        if kind is None:
            suffixes = " ".join(end for ends in _REFERENCE_SUFFIXES.values() for end in ends)
            raise ValueError(f"--reference takes an image, a video or a sound ({suffixes}), not {source!r}")
        reference = getattr(package, pipeline_class.__name__.replace("ModularPipeline", f"{kind}Reference"))
        references.append(reference(image=read_image(source)) if kind == "Image" else reference.from_file(source))
    return references


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which PIL would clip instead of scaling
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image.convert("RGB")


def size_like(picture: Image.Image, area: int, height: int | None, width: int | None) -> tuple[int, int]:
    """(height, width) in the picture's shape. A side that is given stays; with neither, the area does."""
    ratio = picture.height / picture.width
    if height is None:
        height = _rounded(math.sqrt(area * ratio) if width is None else width * ratio)
    return height, _rounded(height / ratio) if width is None else width


def _rounded(side: float) -> int:
    return max(1, round(side / SIZE_STEP)) * SIZE_STEP
