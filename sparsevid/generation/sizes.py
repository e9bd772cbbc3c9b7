"""Names the size as the cause, when a pipeline cannot make a video of it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from ..ops.out_of_memory import is_out_of_memory
from .inputs import SIZE_STEP

BYTES_PER_PIXEL = 12  # pipelines return fp32


def check_fits_memory(frames: int, height: int, width: int) -> None:
    needed, there = frames * height * width * BYTES_PER_PIXEL, psutil.virtual_memory().total
    if needed > there:
        raise ValueError(
            f"{frames} frames of {width}x{height} take {needed / 2**30:.0f} GiB, "
            f"and this machine has {there / 2**30:.0f}: ask for fewer frames or a smaller size"
        )


@contextlib.contextmanager
def blaming_the_size(arguments: Mapping[str, Any]) -> Iterator[None]:
    given = ", ".join(f"{name} {arguments[name]}" for name in ("height", "width", "num_frames") if name in arguments)
    size = given.replace("num_", "") or "its default size"
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise ValueError(f"out of memory at {size}: try a smaller video, or --offload") from error
        if given and any(word in str(error) for word in ("size", "shape")):
            hint = f"sides that are multiples of {SIZE_STEP} and its usual count of frames are safe"
            raise ValueError(f"the model cannot make a video of {size}; {hint} ({error})") from error
        raise
