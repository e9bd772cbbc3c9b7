"""Reads a video file as an encoder's input."""

import itertools
from pathlib import Path

import av
import torch
from torch import Tensor

from ..generation.quality import imagenet_pixels


def read_pixels(path: Path, count: int, size: tuple[int, int], *, crop: bool) -> Tensor:
    """Up to `count` frames from the start, [frames, 3, height, width]; with `crop`, their central square."""
    pixels = []
    # Opened here, so that FFmpeg cannot take the name for a URL.
    with path.expanduser().open("rb") as file:
        try:
            with av.open(file, "r") as container:
                frames = container.decode(video=0) if container.streams.video else ()
                for frame in itertools.islice(frames, count):
                    picture = torch.from_numpy(frame.to_ndarray(format="rgb24"))
                    pixels.append(imagenet_pixels((_central_square(picture) if crop else picture)[None], size))
        except (av.FFmpegError, OSError) as error:  # the latter if FFmpeg seeks outside a short file
            raise ValueError(f"{path} is not a video that can be read: {error.strerror}") from None
    if not pixels:
        raise ValueError(f"{path} holds no video")
    return torch.cat(pixels)


def _central_square(picture: Tensor) -> Tensor:
    side = min(picture.shape[:2])
    top, left = ((length - side) // 2 for length in picture.shape[:2])
    return picture[top : top + side, left : left + side]
