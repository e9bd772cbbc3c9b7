"""The report's pictures, as PNG bytes."""

import io
import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .advice import pareto_front
from .outcomes import Outcome
from .probe import unpack_mask

SKIPPED, KEPT, FRAME, MUTED = "#eef1f5", "#2563eb", "#f59e0b", "#94a3b8"


def speed_against_quality(outcomes: list[Outcome], min_psnr: float) -> bytes:
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    shown = [o for o in outcomes if not o.failed and math.isfinite(o.point[1])]
    front = np.array([o.point for o in pareto_front(shown)]).reshape(-1, 2)
    for outcome in shown:
        axes.errorbar(*outcome.point, xerr=outcome.spread, marker="o", color=MUTED, capsize=3, zorder=1)
    axes.axvline(1, color=MUTED, linestyle=":", label="dense")
    axes.plot(*front.T, "o-", color=KEPT, label="Pareto front")
    axes.axhline(min_psnr, color=FRAME, linestyle="--", label="quality floor")
    for outcome in shown:
        axes.annotate(str(outcome.number), outcome.point, xytext=(5, 5), textcoords="offset points")
    axes.set(xlabel="end-to-end speed-up", ylabel="PSNR of the worst video (dB)")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    return _png(figure)


def mask_picture(mask: dict[str, Any]) -> bytes:
    kinds, (left, right, top, bottom) = unpack_mask(mask), mask["frame"]
    rows, columns = kinds.shape
    kinds[:, :left] = kinds[:, columns - right :] = kinds[:top] = kinds[rows - bottom :] = 2
    figure = Figure((3.2, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(kinds, cmap=ListedColormap([SKIPPED, KEPT, FRAME]), vmin=0, vmax=2, aspect="auto")
    axes.set(title=f"mask of layer {mask['layer']}, head 0", xlabel="key block", ylabel="query block")
    return _png(figure)


def error_picture(layer_errors: list[list[float | None]], largest: float) -> bytes:
    figure = Figure((4.6, 3.2), layout="constrained")
    axes, colours = figure.subplots(), colormaps["viridis"].with_extremes(bad=SKIPPED)
    figure.colorbar(axes.imshow(np.array(layer_errors, float).T, cmap=colours, vmin=0, vmax=largest, aspect="auto"))
    axes.set(title="attention error (grey: dense)", xlabel="computed step", ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return _png(figure)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
