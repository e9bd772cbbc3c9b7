"""Checkpoints whose saved shift, or whose pipeline's default size, is not the one that their makers publish."""

import dataclasses
import re
from pathlib import PurePath
from typing import Any

from .options import Generation

# By the last part of the hub id, or the folder's name.
_PUBLISHED: dict[str, dict[str, Any]] = {
    r"wan2\.2-t2v-a14b-diffusers": {"flow_shift": 12.0},
    r"wan2\.2-ti2v-5b-diffusers": {"height": 704, "width": 1280, "frames": 121},
    r"skyreels-v2-(t2v|df)-[\d.]+b-\d+p-diffusers": {"flow_shift": 8.0},
    r"skyreels-v2-i2v-[\d.]+b-\d+p-diffusers": {"flow_shift": 5.0},
    r"mochi-1-preview": {"frames": 163},
}


def with_published_values(generation: Generation) -> Generation:
    """What was given stays."""
    name = PurePath(generation.model or "").name.lower()
    published = next((values for pattern, values in _PUBLISHED.items() if re.fullmatch(pattern, name)), {})
    unset = {option: value for option, value in published.items() if getattr(generation, option) is None}
    if generation.sigmas is not None:
        unset.pop("flow_shift", None)
    if generation.image is not None and "height" in published:  # the picture gives the shape, and this the area
        unset.pop("height", None)
        unset.pop("width", None)
        unset["area"] = generation.area or published["height"] * published["width"]
    return dataclasses.replace(generation, **unset)
