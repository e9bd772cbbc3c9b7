"""Takes a sequence's video tokens apart from its exact ones, and puts them back. Tensors are [heads, tokens, dim]."""

import torch
from torch import Tensor

from .layout import Layout


class Split:
    def __init__(self, layout: Layout, tokens: int, skipped: int = 0) -> None:
        """For `tokens` that lack the first `skipped` of the layout, as the queries do when those are only keys."""
        self._video = [slice(span.start - skipped, span.stop - skipped) for span in layout.video_spans()]
        starts, stops = [0, *(span.stop for span in self._video)], [*(span.start for span in self._video), tokens]
        self._exact = list(map(slice, starts, stops))

    def exact(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, span] for span in self._exact], 1)

    def video(self, x: Tensor) -> Tensor:
        """A view, unless exact tokens lie between the videos."""
        return x[:, self._video[0]] if len(self._video) == 1 else torch.cat([x[:, span] for span in self._video], 1)

    def put_exact(self, values: Tensor, out: Tensor) -> None:
        _put(values, self._exact, out)

    def put_video(self, values: Tensor, out: Tensor) -> None:
        """`values` came from `video(out)`."""
        if len(self._video) > 1:
            _put(values, self._video, out)


def _put(values: Tensor, spans: list[slice], out: Tensor) -> None:
    for span, part in zip(spans, values.split([span.stop - span.start for span in spans], 1), strict=True):
        out[:, span] = part
