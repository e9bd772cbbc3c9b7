"""Turns stored runs into rows, means for each setting, the Pareto front and the best config."""

import statistics
from dataclasses import dataclass
from typing import Any

import yaml

from ..recipes.options import format_value
from ..settings import Settings
from .store import FORMAT, Run, Store, run_id
from .sweep import Sweep

MEASURES = (
    "psnr",
    "ssim",
    "flicker",
    "perceptual",
    "density",
    "attention_error",
    "attention_speedup",
    "speedup",
    "peak_memory_mb",
)


@dataclass(frozen=True)
class Outcome:
    """One setting, over all prompts and seeds. Runs are by id, their speed-ups among their metrics."""

    number: int
    label: str
    settings: Settings
    runs: dict[str, Run]

    @property
    def failed(self) -> int:
        return sum(run.error is not None for run in self.runs.values())

    def mean(self, measure: str) -> float | None:
        values = [run.metrics[measure] for run in self.runs.values() if run.error is None and measure in run.metrics]
        return statistics.fmean(values) if values else None

    @property
    def point(self) -> tuple[float, float]:
        return self.mean("speedup") or 0.0, self.mean("psnr") or 0.0


def collect(sweep: Sweep, store: Store) -> list[Outcome]:
    outcomes = []
    for number, settings in enumerate(sweep.settings, 1):
        runs = {}
        for scene in sweep.scenes:
            run, dense = store.load(run_id(*scene, settings)), store.load(run_id(*scene, None))
            if run and dense:
                runs[run_id(*scene, settings)] = run
            if run and dense and run.error is None and dense.error is None:
                run.metrics["speedup"] = dense.metrics["seconds"] / run.metrics["seconds"]
                attention = dense.metrics["attention_seconds"], run.metrics["attention_seconds"]
                run.metrics["attention_speedup"] = attention[0] / attention[1] if all(attention) else 1.0
        outcomes.append(Outcome(number, sweep.label(settings), settings, runs))
    return outcomes


def pareto_front(outcomes: list[Outcome]) -> list[Outcome]:
    """The settings that no other beats on both speed and PSNR, slowest first."""
    front: list[Outcome] = []
    for outcome in sorted((o for o in outcomes if not o.failed), key=lambda o: o.point, reverse=True):
        if not front or outcome.point[1] > front[0].point[1]:
            front.insert(0, outcome)
    return front


def fastest_above(outcomes: list[Outcome], min_psnr: float) -> Outcome | None:
    return max((o for o in outcomes if not o.failed and o.point[1] >= min_psnr), key=lambda o: o.point, default=None)


def summary_rows(outcomes: list[Outcome]) -> list[dict[str, Any]]:
    shown = [measure for measure in MEASURES if any(o.mean(measure) is not None for o in outcomes)]
    rows = [{"#": o.number, "setting": o.label, **{measure: o.mean(measure) for measure in shown}} for o in outcomes]
    if any(o.failed for o in outcomes):
        return [{**row, "failed": o.failed} for row, o in zip(rows, outcomes, strict=True)]
    return rows


def csv_rows(outcomes: list[Outcome]) -> list[dict[str, Any]]:
    return [
        {
            "format": FORMAT,
            "prompt": run.prompt,
            "seed": run.seed,
            **{name: format_value(name, value) for name, value in vars(outcome.settings).items()},
            **{("backend_used" if name == "backend" else name): value for name, value in run.metrics.items()},
            "video": None if run.error else f"videos/{identifier}.mp4",
            "error": run.error,
        }
        for outcome in outcomes
        for identifier, run in outcome.runs.items()
    ]


def config_text(sweep: Sweep, best: Outcome) -> str:
    options = {name: value for name, value in vars(sweep.generation).items() if value is not None and name != "seed"}
    given = {name: value for name, value in vars(best.settings).items() if value is not None}
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    body = yaml.safe_dump({**options, **settings}, sort_keys=False, allow_unicode=True)
    return f"# {best.point[0]:.2f}x end to end at {best.point[1]:.1f} dB against dense.\n{body}"
