"""The settings, shared by the processor, `enable`, YAML files and the command line."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .masks.order import ORDERS
from .masks.scores import RANKINGS
from .masks.select import check_sparsity
from .ops.checks import are_counts, is_count
from .ops.registry import BACKENDS

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
TAIL_GROUPS = (0, 16, *BLOCK_SIZES)

Auto = Literal["auto"]


@dataclass(frozen=True)
class Settings:
    """docs/settings.md describes each field. "auto" leaves the choice to the model or the back end."""

    sparsity: float = 0.5
    frame: tuple[int, int, int, int] | Auto = "auto"
    block_shape: tuple[int, int] | Auto = "auto"
    order: str = "auto"
    ranking: str = "error"
    tail: int | Auto = "auto"
    backend: str = "auto"
    dense_above: float | Auto = "auto"
    dense_layers: int = 1
    min_tokens: int | Auto = "auto"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | str):
                object.__setattr__(self, name, value.lower() if isinstance(value, str) else tuple(value))
        check_sparsity(self.sparsity)
        check_choice("order", self.order, ("auto", *ORDERS))
        check_choice("ranking", self.ranking, RANKINGS)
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

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid and getattr(self, name) != "auto":
            raise ValueError(f"{name} must be 'auto' or {expected}, not {getattr(self, name)!r}")

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        for name in changes:
            check_choice("a setting", name, SETTING_NAMES)
        return dataclasses.replace(self, **changes)


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings))


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Raise ValueError, with the nearest valid value, unless `value` is among `choices`."""
    choices = list(choices)
    if value not in choices:
        nearest = difflib.get_close_matches(str(value), choices, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
        raise ValueError(f"{what} cannot be {value!r}: {hint}")
