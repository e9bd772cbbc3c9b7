"""A sweep file: the settings to cross, and the prompts and seeds to try them on."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..recipes.config import PRESETS, find_file, reading_yaml
from ..recipes.options import GENERATION_NAMES, Generation, format_value, parse_value
from ..settings import AIMS, SETTING_NAMES, Settings, changed_settings, check_choice, overlaid

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Sweep:
    generation: Generation
    prompts: tuple[str, ...]
    seeds: tuple[int, ...]
    settings: tuple[Settings, ...]

    @property
    def scenes(self) -> list[tuple[str, int]]:
        return list(itertools.product(self.prompts, self.seeds))

    def label(self, settings: Settings) -> str:
        """The sparsity or tolerance, and whatever else differs from the defaults."""
        aim = "sparsity" if settings.tolerance is None else "tolerance"
        names = dict.fromkeys([aim, *changed_settings(settings)])
        return " ".join(f"{name}={format_value(name, getattr(settings, name))}" for name in names)


def read_sweep(file: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Sweep:
    with reading_yaml(find_file(file, PRESETS / "sweeps")) as content:
        for key in content:
            check_choice("a key", key, ("prompts", "seeds", "sweep", *SETTING_NAMES, *GENERATION_NAMES))
        options = {name: parse_value(name, content[name]) for name in GENERATION_NAMES if name in content}
        generation = Generation(**{**options, **overrides})
        prompts = _as_list(content.get("prompts", []))
        if not prompts or not all(isinstance(prompt, str) and prompt.strip() for prompt in prompts):
            raise ValueError("prompts must list at least one prompt, each as text; quote any that holds ': '")
        seeds = [parse_value("seed", seed) for seed in _as_list(content.get("seeds", []))]
        seeds = [generation.seed] if "seed" in overrides or not seeds else seeds
        for seed in seeds:
            dataclasses.replace(generation, seed=seed)
        shared = {name: content[name] for name in SETTING_NAMES if name in content}
        grids = (_cross(shared, grid) for grid in _as_list(content.get("sweep") or {}))
        settings = tuple(dict.fromkeys(itertools.islice(itertools.chain.from_iterable(grids), MAX_RUNS + 1)))
        if len(settings) * len(prompts) * len(seeds) > MAX_RUNS:
            raise ValueError(f"the sweep has more than {MAX_RUNS} runs")
    unique_prompts = tuple(dict.fromkeys(prompt.strip() for prompt in prompts))
    return Sweep(dataclasses.replace(generation, seed=0), unique_prompts, tuple(dict.fromkeys(seeds)), settings)


def _cross(shared: Mapping[str, Any], grid: object) -> Iterator[Settings]:
    if not isinstance(grid, dict):
        raise ValueError(f"sweep must map settings to lists of values, or be a list of such maps, not {grid!r}")
    for name in grid:
        check_choice("a setting to sweep", name, SETTING_NAMES)
    choices = {name: _choices(name, given) for name, given in overlaid(shared, grid).items()}
    # Sparsities and tolerances are alternatives, so together they make one list.
    aims = [{name: value} for name in AIMS for value in choices.pop(name, [])] or [{}]
    combinations = itertools.product(aims, *choices.values())
    return (Settings(**aim, **dict(zip(choices, values, strict=True))) for aim, *values in combinations)


def _choices(name: str, given: object) -> list[Any]:
    values = _as_list(given)
    if not values:
        raise ValueError(f"{name} lists no values")
    if name in ("frame", "block_shape") and all(isinstance(value, str) and value.isdecimal() for value in values):
        values = [values]  # [128, 512] is one shape
    return [parse_value(name, value) for value in values]


def _as_list(given: object) -> list[Any]:
    return given if isinstance(given, list) else [given]
