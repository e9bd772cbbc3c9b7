"""How many blocks a mask keeps, and its division into chunks."""

import math
from fractions import Fraction
from typing import NamedTuple

from .frame import Frame


class Budget(NamedTuple):
    """A mask of `rows` by `columns` blocks keeps its frame, and a mean of `free` more blocks in each other row."""

    rows: int
    columns: int
    frame: Frame
    free: Fraction

    @property
    def open_rows(self) -> int:
        return self.rows - self.frame.top - self.frame.bottom

    @property
    def open_columns(self) -> int:
        return self.columns - self.frame.left - self.frame.right

    @property
    def density(self) -> float:
        framed = self.frame.blocks(self.rows, self.columns)
        return float((framed + self.open_rows * self.free) / (self.rows * self.columns))

    def with_free(self, free: Fraction) -> "Budget":
        """No row is left empty: with no tail it would have no keys, and the Ascend kernel returns garbage for one."""
        least = Fraction(self.open_columns == self.columns)
        return self._replace(free=min(max(free, least), Fraction(self.open_columns)))

    def equal_rows(self) -> "Budget":
        """Rounded to the same count in every row, by the Ascend kernel's rule."""
        return self._replace(free=Fraction(-(-math.floor(self.free * self.open_rows) // max(self.open_rows, 1))))

    def chunk(self, first: int, step: int) -> "Budget":
        """Of every `step`th row, from row `first` on."""
        rows, top, above_bottom = (
            len(range(first, stop, step)) for stop in (self.rows, self.frame.top, self.rows - self.frame.bottom)
        )
        return self._replace(rows=rows, frame=self.frame._replace(top=top, bottom=rows - above_bottom))


def kept_share(sparsity: float) -> Fraction:
    # Through its decimal digits, so that 1 - 0.9 is one tenth and not a hair less.
    return 1 - Fraction(str(float(sparsity)))


def check_frame_fits(rows: int, columns: int, sparsity: float, frame: Frame) -> None:
    forced, kept = frame.blocks(rows, columns), math.floor(rows * columns * kept_share(sparsity))
    if forced > kept:
        raise ValueError(
            f"frame {tuple(frame)} forces {forced} of the {rows}×{columns} blocks, but sparsity {sparsity} keeps only "
            f"{kept}: use a smaller frame, a lower sparsity or frame='auto'"
        )


def plan_budget(rows: int, columns: int, share: Fraction, frame: Frame, *, elastic: bool = False) -> Budget:
    """Keep `share` of the blocks. An `elastic` frame takes half of those at most, and the rest of it comes on top."""
    budget = Budget(rows, columns, frame.fitted(rows, columns), Fraction(0))
    kept, forced = rows * columns * share, frame.blocks(rows, columns)
    free = max(kept - forced, kept / 2) if elastic else kept - forced
    return budget.with_free(free / max(budget.open_rows, 1))
