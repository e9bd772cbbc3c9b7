"""What one forward's noise says about each sample: its level, and which of its frames are given."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from einops import reduce
from torch import Tensor

from ..masks.layout import Layout
from .call import Sample


def read_samples(
    layout: Layout, batch: int, noise: Tensor, lengths: Tensor | None = None, marked: Tensor | None = None
) -> list[Sample]:
    """This waits for the device once, so that no layer has to.

    Args:
        layout: Of every sample. Its last video is the one that is being made.
        batch: The count of samples.
        noise: A level for all, or for each sample, frame or token. Frames at under half the highest are given.
        lengths: Each sample's tokens before its padding.
        marked: Bool [batch, frames], for further given frames.
    """
    noise = _noise_by_frame(noise, layout).expand(batch, -1)
    level = noise.amax(1, keepdim=True)
    given = noise < level / 2
    if marked is not None:
        marked = marked[:, : given.shape[1]]
        given[:, : marked.shape[1]] |= marked.to(given.device)
    real = torch.zeros_like(level) if lengths is None else lengths[:, None].to(level).expand(batch, 1)
    return [
        Sample(layout.with_last_given(*given_at_ends(flags)), noise_level, None if lengths is None else int(length))
        for noise_level, length, *flags in torch.cat([level, real, given.to(level)], 1).tolist()
    ]


def fully_marked(mask: Tensor) -> Tensor:
    """[batch, frames] from a mask [batch, channels, frames, height, width]."""
    return (mask > 0).any(1).flatten(2).all(2)


def given_at_ends(flags: Sequence[object]) -> tuple[int, int]:
    """The counts of leading and of trailing frames whose flag is set."""
    return len(list(takewhile(bool, flags))), len(list(takewhile(bool, reversed(flags))))


def _noise_by_frame(noise: Tensor, layout: Layout) -> Tensor:
    """[batch or 1, frames of the last video]."""
    noise, video, stop = torch.atleast_1d(noise).float(), layout.videos[-1], layout.video_spans()[-1].stop
    noise = noise.reshape(len(noise), -1)
    if noise.shape[1] >= stop:
        by_token = noise[:, stop - video.tokens : stop]
        return reduce(by_token, "batch (frame token) -> batch frame", "max", frame=video.frames)
    return noise if noise.shape[1] == video.frames else noise.amax(1, keepdim=True).expand(-1, video.frames)
