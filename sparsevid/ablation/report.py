"""report.html: one file, which needs no network."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from ..output.tables import format_cell
from . import figures
from .advice import Advice
from .outcomes import Outcome, Results
from .runner import DIFFERENCE_GAIN
from .store import Store
from .summary import earlier_rows, summary_rows
from .sweep import Sweep

VIDEOS_PER_SETTING = 4  # keeps the page small; videos/ holds them all


def render_report(sweep: Sweep, store: Store, results: Results, advice: Advice, min_psnr: float, device: str) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(cell=format_cell, base64=lambda data: base64.b64encode(data).decode())
    outcomes = [*results.outcomes, *results.earlier]
    steps = (step for outcome in outcomes for run in outcome.runs.values() for step in run.layer_errors)
    largest_error = max((error for step in steps for error in step if error), default=1)
    return environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).render(
        model=sweep.generation.model or "the demo model",
        size=results.dense[0].metrics["size"] if results.dense else "no video",
        steps=sweep.generation.steps,
        device=device,
        made_by=store.made_by,
        scenes=len(sweep.scenes),
        advice=advice,
        rows=summary_rows(results),
        earlier_rows=earlier_rows(results),
        chart=figures.speed_against_quality(results.outcomes, min_psnr),
        sections=[_section(outcome, store, largest_error) for outcome in outcomes],
        gain=DIFFERENCE_GAIN,
    )


def _section(outcome: Outcome, store: Store, largest_error: float) -> dict[str, Any]:
    good = ((name, run) for name, run in outcome.runs.items() if not run.error)
    worst_first = sorted(good, key=lambda pair: pair[1].metrics["psnr"])
    pictures = []
    if worst_first and (worst := worst_first[0][1]).mask:
        pictures = [figures.mask_picture(worst.mask), figures.error_picture(worst.layer_errors, largest_error)]
    previews = ((run, store.video(name, ".preview.mp4")) for name, run in worst_first[:VIDEOS_PER_SETTING])
    return {
        "outcome": outcome,
        "made_by": next((run.made_by for run in outcome.runs.values() if run.made_by != store.made_by), None),
        "pictures": pictures,
        "videos": [(run, path.read_bytes()) for run, path in previews if path.exists()],
        "failures": [run for run in outcome.runs.values() if run.error],
    }
