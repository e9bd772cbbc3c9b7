"""The frame: block columns that every row keeps, and rows that are kept whole."""

import math
from fractions import Fraction
from typing import NamedTuple

from ..ops.problem import BlockShape
from ..ops.sabi import block_count

Grid = tuple[int, int, int]


class Frame(NamedTuple):
    """Leading and trailing columns, then leading and trailing rows, in blocks."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0

    def fitted(self, rows: int, columns: int) -> "Frame":
        """The same blocks, with no side counted twice."""
        left, top = min(self.left, columns), min(self.top, rows)
        return Frame(left, min(self.right, columns - left), top, min(self.bottom, rows - top))

    def blocks(self, rows: int, columns: int) -> int:
        left, right, top, bottom = self.fitted(rows, columns)
        return (top + bottom) * columns + (rows - top - bottom) * (left + right)


def auto_frame(grid: Grid, block_shape: BlockShape, conditioning: tuple[int, int] = (0, 0)) -> Frame:
    """The first latent frame's columns, and the rows and columns of the leading and trailing conditioning frames."""
    frames, per_frame = grid[0], grid[1] * grid[2]
    if frames == 1:
        return Frame()
    (block_q, block_kv), tokens = block_shape, frames * per_frame
    leading, trailing = (min(count, frames) * per_frame for count in conditioning)

    def trailing_blocks(block: int) -> int:
        return block_count(tokens, block) - (tokens - trailing) // block if trailing else 0

    left, top = block_count(max(leading, per_frame), block_kv), block_count(leading, block_q)
    frame = Frame(left, trailing_blocks(block_kv), top, trailing_blocks(block_q))
    return frame.fitted(block_count(tokens, block_q), block_count(tokens, block_kv))


class Budget(NamedTuple):
    """How a mask of `rows` by `columns` blocks is filled: its frame, and `free` more blocks in each other row."""

    rows: int
    columns: int
    frame: Frame
    free: int

    @property
    def density(self) -> float:
        open_rows = self.rows - self.frame.top - self.frame.bottom
        return (self.frame.blocks(self.rows, self.columns) + open_rows * self.free) / (self.rows * self.columns)


def plan_budget(rows: int, columns: int, sparsity: float, frame: Frame, *, elastic: bool = False) -> Budget:
    """Share out the blocks. An `elastic` frame takes a quarter of the budget at most, and the rest comes on top."""
    fitted, forced = frame.fitted(rows, columns), frame.blocks(rows, columns)
    # Through its decimal digits, so that 1 - 0.9 is one tenth and not a hair less.
    budget = math.floor(rows * columns * (1 - Fraction(str(float(sparsity)))))
    if elastic:
        budget = rows * columns if sparsity == 0 else budget + max(0, forced - budget // 4)
    elif forced > budget:
        raise ValueError(
            f"frame {tuple(frame)} forces {forced} of the {rows}×{columns} blocks, but sparsity {sparsity} keeps only "
            f"{budget}: use a smaller frame, a lower sparsity or frame='auto'"
        )
    open_rows, framed_columns = rows - fitted.top - fitted.bottom, fitted.left + fitted.right
    free = block_count(budget - forced, open_rows) if open_rows else 0
    # No row is left empty: the Ascend kernel returns garbage for one.
    return Budget(rows, columns, fitted, min(max(free, 1 - framed_columns), columns - framed_columns))
