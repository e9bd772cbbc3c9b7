"""What to generate, and how the text of a command line or YAML file becomes options and settings."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..settings import SETTING_NAMES, Settings, check_choice

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
OFFLOADS = ("none", "model", "group", "sequential")


@dataclass(frozen=True)
class Generation:
    """None leaves a choice to the pipeline, whose defaults are its published ones."""

    model: str | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    steps: int | None = None
    seed: int = 0
    guidance: float | None = None
    true_cfg: float | None = None
    negative_prompt: str | None = None
    fps: float | None = None
    image: str | None = None
    last_image: str | None = None
    pose_video: str | None = None
    face_video: str | None = None
    lora: str | None = None
    device: str | None = None
    dtype: str | None = None
    offload: str = "none"

    def __post_init__(self) -> None:
        for name in ("height", "width", "frames", "steps", "fps"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be positive, not {value}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be from 0 to 2**63 - 1, not {self.seed}")
        if self.dtype is not None:
            check_choice("dtype", self.dtype, DTYPES.values())
        check_choice("offload", self.offload, OFFLOADS)


GENERATION_NAMES = tuple(field.name for field in dataclasses.fields(Generation))


def _number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _counts(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.split(r"\s*[,x×]\s*|\s+", text.strip("[]() ")))


def _or_words(convert: Callable[[str], Any], **words: Any) -> Callable[[str], Any]:
    known = {"auto": "auto", **words}
    return lambda text: known[text.lower()] if text.lower() in known else convert(text.lower())


_WHOLE, _NUMBER = (int, "a whole number"), (_number, "a number")
_CONVERTERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(("height", "width", "frames", "steps", "seed", "dense_layers"), _WHOLE),
    **dict.fromkeys(("sparsity", "tolerance", "guidance", "true_cfg", "fps"), _NUMBER),
    **dict.fromkeys(("device", "offload"), (str.lower, "")),
    "dtype": (lambda text: DTYPES.get(text.lower(), text.lower()), ""),
    "frame": (_or_words(_counts, none=(0, 0, 0, 0)), "auto, none or L,R,T,B"),
    "block_shape": (_or_words(_counts), "auto or a shape such as 128x512"),
    "tail": (_or_words(int, off=0, none=0, false=0, on="auto", true="auto"), "auto, off or keys per centroid"),
    "dense_above": (_or_words(_number), "auto or a noise level"),
    "min_tokens": (_or_words(int), "auto or a whole number"),
}


def parse_value(name: str, given: object) -> Any:
    """`given` is text, or a list of numbers as text."""
    check_choice("a key", name, (*SETTING_NAMES, *GENERATION_NAMES))
    convert, expected = _CONVERTERS.get(name, (str, "text"))
    text = ",".join(map(str, given)) if isinstance(given, list) and name in ("frame", "block_shape") else given
    if not isinstance(text, str):
        raise ValueError(f"{name} takes one value, not {given!r}")
    try:
        return convert(text.strip())
    except ValueError:
        raise ValueError(f"{name} must be {expected}, not {given!r}") from None


def parse_values(given: Mapping[str, object]) -> dict[str, Any]:
    return {name: parse_value(name, value) for name, value in given.items()}


def split_values(values: Mapping[str, Any]) -> tuple[Settings, Generation]:
    return (
        Settings(**{name: value for name, value in values.items() if name in SETTING_NAMES}),
        Generation(**{name: value for name, value in values.items() if name in GENERATION_NAMES}),
    )


def format_value(name: str, value: object) -> str:
    """As `parse_value` reads it."""
    if value is None:
        return ""
    return ("x" if name == "block_shape" else ",").join(map(str, value)) if isinstance(value, tuple) else str(value)
