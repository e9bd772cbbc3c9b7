"""report.html, which needs no network. It holds its pictures, and plays the files of videos/ beside it."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from ..output import format_cell
from ..recipes.recipe import OPTIONS
from ..settings import changed_settings
from .advice import Advice
from .pictures import error_picture, mask_picture, quality_against_work
from .results import CONFIDENCE, Outcome, Results, earlier_rows, summary_rows
from .runner import DIFFERENCE, DIFFERENCE_GAIN
from .store import Store
from .sweep import Sweep

PLAYED_PER_SETTING = 2  # the others are linked

# Each column's heading, and what stands under it.
COLUMNS = {
    "#": ("#", ""),
    "setting": ("setting", "what differs from the defaults"),
    "worst_psnr": ("worst PSNR", "dB of the video least like dense; higher is closer"),
    "work": ("work", "share of attention that was computed exactly"),
    "speedup": ("speed-up", "end to end, against the same video made dense"),
    "interval": ("interval", f"holds the true speed-up, with {CONFIDENCE:.0%} confidence"),
    "over_cache": ("over cache", "what sparsity adds to the cache alone"),
    "attention_speedup": ("in attention", "speed-up of all self-attention"),
    "timings": ("timings", "pairs of a dense run and this setting's"),
    "seconds": ("seconds", "for one video"),
    "skipped_steps": ("skipped", "steps that the cache did not compute"),
    "psnr": ("mean PSNR", "dB, over all its videos"),
    "ssim": ("SSIM", "likeness of structure; 1 is equal"),
    "flicker": ("flicker", "change of the difference from frame to frame, of 255"),
    "perceptual": ("perceptual", "distance of DINOv2 features; 0 is equal"),
    "density": ("density", "share of blocks computed in the sparse calls"),
    "attention_error": ("error", "relative, of a sparse call's output"),
    "peak_memory_mb": ("memory", "at its peak, in MiB"),
    "failed": ("failed", "runs that gave no video"),
    "made_by": ("made by", "versions"),
}


def render_report(sweep: Sweep, store: Store, results: Results, advice: Advice, min_psnr: float) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(cell=format_cell, base64=lambda data: base64.b64encode(data).decode())
    outcomes = [*results.outcomes, *results.earlier]
    page, style, script = (Path(__file__).with_suffix(end).read_text("utf-8") for end in (".html", ".css", ".js"))
    twins = {run.scene: identifier for identifier, run in store.runs.items() if run.settings is None}
    best_first = sorted(outcomes, key=lambda outcome: outcome is not advice.best)
    return environment.from_string(page).render(
        style=style,
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
        model=sweep.generation.model or "the demo model",
        size=results.dense[0].metrics["size"] if results.dense else "no video",
        steps=store.identity["steps"],
        device=store.identity["device"],
        made_by=store.made_by,
        advice=advice,
        columns=COLUMNS,
        rows=summary_rows(results),
        earlier_rows=earlier_rows(results),
        terms=_terms(outcomes),
        has_plain=any(outcome.variant.is_plain for outcome in outcomes),
        chart=quality_against_work(results.outcomes, min_psnr, advice.best),
        narrow_chart=quality_against_work(results.outcomes, min_psnr, advice.best, narrow=True),
        sections=[_section(outcome, store, twins) for outcome in best_first],
        played=PLAYED_PER_SETTING,
        gain=DIFFERENCE_GAIN,
    )


def _terms(outcomes: list[Outcome]) -> dict[str, str]:
    """The settings that the labels name."""
    used = dict.fromkeys(name for outcome in outcomes for name in changed_settings(outcome.variant.settings))
    labels = " ".join(outcome.variant.label for outcome in outcomes)
    terms = {name: OPTIONS[name].help for name in used if f"{name}=" in labels}
    return terms | (
        {"cache": "a step cache, which reuses earlier steps, and its strength"} if "cache=" in labels else {}
    )


def _section(outcome: Outcome, store: Store, twins: dict[Any, str]) -> dict[str, Any]:
    good = ((name, run) for name, run in outcome.runs.items() if not run.error)
    worst_first = sorted(good, key=lambda pair: pair[1].metrics["psnr"])
    worst = worst_first[0][1] if worst_first else None
    videos = []
    for name, run in worst_first:
        files = {
            "dense": store.video(twins.get(run.scene, "")),
            "this setting": store.video(name),
            f"difference ×{DIFFERENCE_GAIN}": store.video(name, DIFFERENCE),
        }
        videos.append((run, {label: f"videos/{path.name}" for label, path in files.items() if path.is_file()}))
    return {
        "outcome": outcome,
        "made_by": next((run.made_by for run in outcome.runs.values() if run.made_by != store.made_by), None),
        "pictures": (error_picture(worst.layer_errors), mask_picture(worst.mask)) if worst and worst.mask else None,
        "videos": videos,
        "failures": [run for run in outcome.runs.values() if run.error],
    }
