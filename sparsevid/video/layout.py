"""What one forward's inputs say about each sample: where its tokens lie, and how noisy it is."""

import inspect
import math
from itertools import takewhile

import torch
from einops import reduce
from torch import Tensor

from ..masks.frame import Grid
from ..routing.call import SampleLayout
from .model import Config, Inputs, VideoModel


def argument_names(transformer_class: type) -> list[str]:
    """Of the model's forward. A wrapper that takes `*args` hides them, so the nearest ancestor that does not tells."""
    for ancestor in transformer_class.__mro__:
        if "forward" in vars(ancestor):
            parameters = inspect.signature(vars(ancestor)["forward"]).parameters
            if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
                return list(parameters)[1:]
    return ["hidden_states"]


def read_layouts(model: VideoModel, config: Config, inputs: Inputs) -> list[SampleLayout]:
    """This waits for the device once, so that no layer has to."""
    batch, grid = len(inputs["hidden_states"]), model.grid(config, inputs)
    start = model.video_start(config, inputs) if model.video_start else 0
    noise = _noise_by_frame(model.noise(config, inputs), grid, start).expand(batch, -1)
    level = noise.amax(1, keepdim=True)
    given = noise < level / 2
    if model.given_frames and (marked := model.given_frames(config, inputs)) is not None:
        marked = marked[:, : grid[0]]
        given[:, : marked.shape[1]] |= marked.to(given.device)
    text = model.text_lengths(config, inputs)[:, None].to(level) if model.text_lengths else torch.full_like(level, -1)
    rows = torch.cat([level, text.expand(batch, 1), given.to(level)], 1).tolist()
    return [SampleLayout(*grid, start, int(row[1]), _run(row[2:]), _run(row[:1:-1]), row[0]) for row in rows]


def _noise_by_frame(noise: Tensor, grid: Grid, start: int) -> Tensor:
    """[batch or 1, frames], from a level for each sample, frame or token."""
    noise, tokens = torch.atleast_1d(noise).float(), math.prod(grid)
    noise = noise.reshape(len(noise), -1)
    if noise.shape[1] >= start + tokens:
        return reduce(noise[:, start : start + tokens], "batch (frame token) -> batch frame", "max", frame=grid[0])
    return noise if noise.shape[1] == grid[0] else noise.amax(1, keepdim=True).expand(-1, grid[0])


def _run(flags: list[float]) -> int:
    return len(list(takewhile(bool, flags)))
