"""A step cache, as `NAME[:STRENGTH]`."""

from typing import NamedTuple

from ..settings import check_choice

# first-block skips a step while the first block's output has changed by less than this threshold. taylorseer computes
# one step in this many, and extrapolates the others.
DEFAULT_STRENGTH = {"first-block": 0.1, "taylorseer": 5}


class Cache(NamedTuple):
    name: str
    strength: float

    def __str__(self) -> str:
        return f"{self.name}:{self.strength:g}"


def parse_cache(text: str) -> Cache | None:
    name, _, number = (part.strip() for part in text.lower().replace("_", "-").partition(":"))
    if name in ("none", "off") and not number:
        return None
    check_choice("cache", name, DEFAULT_STRENGTH)
    try:
        strength = float(number or DEFAULT_STRENGTH[name])
    except ValueError:
        strength = 0
    if name == "first-block" and not 0 < strength <= 1:
        raise ValueError(f"first-block takes a threshold above 0 and up to 1, not {number!r}")
    if name == "taylorseer" and not (strength >= 2 and strength % 1 == 0):
        raise ValueError(f"taylorseer takes a whole interval of 2 steps or more, not {number!r}")
    return Cache(name, strength)
