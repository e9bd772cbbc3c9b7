"""report.html: one file, which needs no network."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from ..output.tables import format_cell
from . import figures
from .runner import DIFFERENCE_GAIN
from .store import Store
from .summary import Outcome, summary_rows
from .sweep import Sweep

VIDEOS_PER_SETTING = 4  # keeps the page small; videos/ holds them all


def render_report(sweep: Sweep, store: Store, outcomes: list[Outcome], best: Outcome | None, min_psnr: float) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(cell=format_cell, base64=lambda data: base64.b64encode(data).decode())
    return environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).render(
        model=sweep.generation.model or "the demo model",
        scenes=len(sweep.scenes),
        best=best,
        min_psnr=min_psnr,
        rows=summary_rows(outcomes),
        chart=figures.speed_against_quality(outcomes, min_psnr),
        sections=[_section(outcome, store) for outcome in outcomes],
        gain=DIFFERENCE_GAIN,
    )


def _section(outcome: Outcome, store: Store) -> dict[str, Any]:
    worst_first = sorted(
        (item for item in outcome.runs.items() if not item[1].error), key=lambda i: i[1].metrics["psnr"]
    )
    pictures = []
    if worst_first and (worst := worst_first[0][1]).mask:
        largest = max(error or 0 for step in worst.layer_errors for error in step)
        pictures = [figures.mask_picture(worst.mask), figures.error_picture(worst.layer_errors, largest or 1)]
    previews = ((run, store.video(name, ".preview.mp4")) for name, run in worst_first[:VIDEOS_PER_SETTING])
    return {
        "outcome": outcome,
        "pictures": pictures,
        "videos": [(run, path.read_bytes()) for run, path in previews if path.exists()],
        "failures": [run for run in outcome.runs.values() if run.error],
    }
