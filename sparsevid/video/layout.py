"""What one forward's inputs say about each sample: where its tokens lie, and how noisy it is."""

import inspect

from ..masks.layout import Layout, Video, check_segments
from ..routing.call import Sample
from ..routing.samples import read_samples
from .model import Config, Inputs, VideoModel


def argument_names(transformer_class: type) -> list[str]:
    """Of the model's forward. A wrapper that takes `*args` hides them, so the nearest ancestor that does not tells."""
    for ancestor in transformer_class.__mro__:
        if "forward" in vars(ancestor):
            parameters = inspect.signature(vars(ancestor)["forward"]).parameters
            if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
                return list(parameters)[1:]
    return ["hidden_states"]


def samples_of(model: VideoModel, config: Config, inputs: Inputs, batch: int) -> list[Sample]:
    layout = _layout_of(model, config, inputs)
    text = model.text_lengths(config, inputs) if model.text_lengths else None
    lengths = None if text is None else layout.video_spans()[-1].stop + text
    marked = model.given_frames(config, inputs) if model.given_frames else None
    return read_samples(layout, batch, model.noise(config, inputs), lengths, marked)


def _layout_of(model: VideoModel, config: Config, inputs: Inputs) -> Layout:
    if model.grid is not None:
        start = model.video_start(config, inputs) if model.video_start else 0
        return Layout(start, Video(*model.grid(config, inputs)), ...)
    assert model.layout is not None
    check_segments(segments := model.layout(config, inputs))
    return Layout(*segments)
