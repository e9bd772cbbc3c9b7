"""Input images and videos, and the size that keeps their shape."""

import math

import numpy as np
from diffusers.utils import load_image, load_video
from PIL import Image

SIZE_STEP = 32  # every supported model takes multiples of this


def read_image(source: str) -> Image.Image:
    return load_image(source, convert_method=_to_rgb)


def read_video(source: str) -> list[Image.Image]:
    return [frame.convert("RGB") for frame in load_video(source)]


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
