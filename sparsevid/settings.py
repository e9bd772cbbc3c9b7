"""The settings, shared by the processor, `enable`, YAML files and the command line."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .masks.order import ORDERS
from .masks.scores import RANKINGS
from .masks.select import check_sparsity
from .ops.backend import PRECISIONS
from .ops.checks import are_counts, is_count
from .ops.registry import BACKENDS

DEFAULT_SPARSITY = 0.5
AIMS = ("sparsity", "tolerance")  # a call is given one or the other
SCHEDULE_NAMES = ("dense_above", "dense_layers", "min_tokens")
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
TAIL_GROUPS = (0, 16, *BLOCK_SIZES)

Auto = Literal["auto"]


@dataclass(frozen=True)
class Settings:
    """docs/settings.md describes each field. "auto" leaves the choice to the model or the back end."""

    sparsity: float | None = None  # DEFAULT_SPARSITY, unless there is a tolerance
    frame: tuple[int, int, int, int] | Auto = "auto"
    block_shape: tuple[int, int] | Auto = "auto"
    order: str = "auto"
    ranking: str = "error"
    tail: int | Auto = "auto"
    backend: str = "auto"
    dense_above: float | Auto = "auto"
    dense_layers: int = 1
    min_tokens: int | Auto = "auto"
    tolerance: float | None = None
    precision: str = "auto"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | str):
                object.__setattr__(self, name, value.lower() if isinstance(value, str) else tuple(value))
        self._check_aim()
        check_choice("order", self.order, ("auto", *ORDERS))
        check_choice("ranking", self.ranking, RANKINGS)
        check_choice("precision", self.precision, ("auto", *PRECISIONS))
        check_choice("backend", self.backend, ("auto", *BACKENDS))
        self._require("frame", are_counts(self.frame, 4), "four block counts (L, R, T, B)")
        sizes_fit = are_counts(self.block_shape, 2) and all(size in BLOCK_SIZES for size in self.block_shape)
        self._require("block_shape", sizes_fit, f"two of {BLOCK_SIZES}")
        self._require("tail", is_count(self.tail) and self.tail in TAIL_GROUPS, f"one of {TAIL_GROUPS}")
        is_level = is_count(self.dense_above) or isinstance(self.dense_above, float)
        self._require("dense_above", is_level and 0 <= float(self.dense_above) <= 1, "a noise level from 0 to 1")
        self._require("min_tokens", is_count(self.min_tokens), "a count of tokens")
        if not is_count(self.dense_layers):
            raise ValueError(f"dense_layers must be a count of layers, not {self.dense_layers!r}")

    def _check_aim(self) -> None:
        if self.tolerance is None:
            object.__setattr__(self, "sparsity", DEFAULT_SPARSITY if self.sparsity is None else self.sparsity)
            check_sparsity(self.sparsity)
        elif self.sparsity is not None:
            raise ValueError(f"give a sparsity or a tolerance, not both ({self.sparsity!r} and {self.tolerance!r})")
        elif not isinstance(self.tolerance, float) or not 0 < self.tolerance < 1:
            raise ValueError(
                f"tolerance must be a relative error between 0 and 1, such as 0.05, not {self.tolerance!r}"
            )
        elif self.ranking == "pooled":
            raise ValueError("a tolerance needs ranking 'error': 'pooled' cannot compare the blocks of different rows")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid and getattr(self, name) != "auto":
            raise ValueError(f"{name} must be 'auto' or {expected}, not {getattr(self, name)!r}")

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        for name in changes:
            check_choice("a setting", name, SETTING_NAMES)
        return Settings(**overlaid(vars(self), changes))


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings))


def overlaid(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with `changes`. A new sparsity or tolerance replaces either."""
    replaced = AIMS if any(changes.get(name) is not None for name in AIMS) else ()
    return {**{name: value for name, value in values.items() if name not in replaced}, **changes}


def changed_settings(settings: Settings) -> dict[str, Any]:
    """Those that are given and differ from the defaults."""
    defaults = vars(Settings())
    return {name: value for name, value in vars(settings).items() if value not in (None, defaults[name])}


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Raise ValueError, with the nearest valid value, unless `value` is among `choices`."""
    choices = list(choices)
    if value not in choices:
        nearest = difflib.get_close_matches(str(value), choices, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
        raise ValueError(f"{what} cannot be {value!r}: {hint}")
