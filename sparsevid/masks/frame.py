"""The frame: block columns that every row keeps, and rows that are kept whole."""

import math
from fractions import Fraction
from typing import NamedTuple

from ..ops.problem import BlockShape
from ..ops.sabi import block_count
from .layout import Grid, Layout, Video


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

    def in_narrower_columns(self, tokens: int, wide: int, narrow: int) -> "Frame":
        """The same keys, counted in columns of `narrow` and not of `wide`."""
        before_right = max(0, block_count(tokens, wide) - self.right) * wide
        right = block_count(tokens, narrow) - before_right // narrow if self.right else 0
        return self._replace(left=self.left * wide // narrow, right=right)


def auto_frame(
    grid: Grid, block_shape: BlockShape, conditioning: tuple[int, int] = (0, 0), share: Fraction | None = None
) -> Frame:
    """The rows and columns of the leading and trailing conditioning frames, and the first latent frame's columns.

    Args:
        grid: (frames, height, width) in tokens.
        block_shape: Queries by keys in a block.
        conditioning: The counts of leading and trailing latent frames that are given images.
        share: Of the blocks that are kept. If given, the first frame's columns go only as far as the frame fits in a
            quarter of that.
    """
    return frame_for(Layout(Video(*grid, conditioning)), block_shape, share)


def frame_for(layout: Layout, block_shape: BlockShape, share: Fraction | None) -> Frame:
    """`auto_frame` for several videos, taken as one."""
    (block_q, block_kv), tokens, first, last = block_shape, layout.video_tokens, layout.videos[0], layout.videos[-1]
    if tokens == first.frame_tokens:
        return Frame()
    leading = min(first.given[0], first.frames) * first.frame_tokens
    trailing = min(last.given[1], last.frames) * last.frame_tokens

    def trailing_blocks(block: int) -> int:
        return block_count(tokens, block) - (tokens - trailing) // block if trailing else 0

    rows, columns = block_count(tokens, block_q), block_count(tokens, block_kv)
    left, top = block_count(leading, block_kv), block_count(leading, block_q)
    given = Frame(left, trailing_blocks(block_kv), top, trailing_blocks(block_q)).fitted(rows, columns)
    sink = block_count(first.frame_tokens, block_kv)
    if share is not None:
        room = rows * columns * share / 4 - given.blocks(rows, columns)
        sink = min(sink, given.left + math.floor(room / max(rows - given.top - given.bottom, 1)))
    return given._replace(left=max(given.left, sink)).fitted(rows, columns)
