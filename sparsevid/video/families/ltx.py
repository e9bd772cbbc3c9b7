"""LTX and LTX-2 take their tokens packed."""

from ...masks.layout import Grid
from ..model import Config, Inputs


def grid(config: Config, inputs: Inputs) -> Grid:
    return _place(inputs)[1]


def key_frame_tokens(config: Config, inputs: Inputs) -> int:
    return _place(inputs)[0]


def _place(inputs: Inputs) -> tuple[int, Grid]:
    """The pipelines that add key frames give coordinates, and either no size or one of 1×1×1."""
    size = inputs.get("num_frames", 1), inputs.get("height", 1), inputs.get("width", 1)
    if size != (1, 1, 1) or "video_coords" not in inputs:
        return 0, size
    time, row, column = inputs["video_coords"][0].cpu().reshape(3, inputs["hidden_states"].shape[1], -1)[..., 0]
    start = int(time.abs().argmin())
    height, width = len(row[start:].unique()), len(column[start:].unique())
    return start, ((len(time) - start) // (height * width), height, width)
