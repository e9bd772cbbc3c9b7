"""Stored runs, gathered by setting, with their speed-ups."""

import collections
import dataclasses
import statistics
from dataclasses import dataclass

from ..recipes.cache import parse_cache
from ..settings import Settings
from .store import Run, Store
from .sweep import Sweep, Variant


@dataclass(frozen=True)
class Outcome:
    """One setting, over all prompts and seeds. Runs are by id, their speed-ups among their metrics."""

    number: int
    variant: Variant
    runs: dict[str, Run]
    dense_jitter: float  # the range of the dense timings, as a share of the slowest

    @property
    def failed(self) -> int:
        return sum(run.error is not None for run in self.runs.values())

    def values(self, measure: str) -> list[float]:
        return [run.metrics[measure] for run in self.runs.values() if run.error is None and measure in run.metrics]

    def mean(self, measure: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(measure)) else None

    @property
    def worst_psnr(self) -> float | None:
        return min(self.values("psnr"), default=None)

    @property
    def spread(self) -> float | None:
        """Of the speed-up: its range over the videos, or what the dense timings alone could move it by."""
        speedups = self.values("speedup")
        return max(max(speedups) - min(speedups), statistics.fmean(speedups) * self.dense_jitter) if speedups else None

    @property
    def point(self) -> tuple[float, float]:
        return self.mean("speedup") or 0.0, self.worst_psnr or 0.0

    @property
    def dense_reasons(self) -> collections.Counter[str]:
        return sum((collections.Counter(run.dense_reasons) for run in self.runs.values()), collections.Counter())


@dataclass(frozen=True)
class Results:
    dense: list[Run]
    outcomes: list[Outcome]
    earlier: list[Outcome]  # by other versions of sparsevid, torch or diffusers


def collect(sweep: Sweep, store: Store) -> Results:
    def stored(variant: Variant | None) -> dict[str, Run]:
        identifiers = (store.id_of(*scene, variant) for scene in sweep.scenes)
        return {identifier: store.runs[identifier] for identifier in identifiers if identifier in store.runs}

    outcomes = [_outcome(number, v, stored(v), store) for number, v in enumerate(sweep.variants, 1)]
    groups: dict[tuple[str | None, Variant], dict[str, Run]] = collections.defaultdict(dict)
    for identifier, run in store.runs.items():
        if run.made_by != store.made_by and run.settings is not None:
            variant = Variant(Settings(**run.settings), parse_cache(run.cache or "none"))
            groups[run.made_by, variant][identifier] = run
    in_order = sorted(groups, key=lambda key: (str(key[0]), key[1].label))
    earlier = [_outcome(number, key[1], groups[key], store) for number, key in enumerate(in_order, len(outcomes) + 1)]
    return Results([run for run in stored(None).values() if run.error is None], outcomes, earlier)


def _outcome(number: int, variant: Variant, runs: dict[str, Run], store: Store) -> Outcome:
    """Each run is compared with the fastest dense run of its own process."""
    jitter, timed = 0.0, dict(runs)
    for identifier, run in runs.items():
        if run.error is None and (timings := store.dense_timings(run)):
            fastest, attention = min(timings), run.metrics["attention_seconds"]
            jitter = max(jitter, 1 - fastest.seconds / max(timings).seconds)
            speedups = {
                "speedup": fastest.seconds / run.metrics["seconds"],
                "attention_speedup": fastest.attention_seconds / attention if attention else 1.0,
            }
            timed[identifier] = dataclasses.replace(run, metrics=run.metrics | speedups)
    return Outcome(number, variant, timed, jitter)
