import random

import pytest
import torch

from sparsevid.masks import auto_frame, select_sabi
from sparsevid.masks.frame import plan_budget
from tests.support.exact import randn, to_blocks


@pytest.mark.parametrize(
    ("rows", "columns", "frame", "sparsity", "per_row", "in_all"),
    [
        (8, 8, (1, 1, 1, 1), 0.5, 3, 34),
        (8, 8, (1, 1, 1, 1), 0.5625, 2, 28),
        (8, 8, (0, 0, 0, 0), 0.7, 3, 24),
        (32, 8, (1, 1, 3, 1), 0.5, 4, 144),
        (929, 929, (29, 1, 29, 1), 0.5, 449, 431521),
        (929, 929, (29, 1, 29, 1), 0.9, 65, 86305),
        (929, 465, (15, 1, 29, 1), 0.5, 225, 216225),
        (929, 233, (8, 1, 29, 1), 0.5, 113, 108577),
        (929, 233, (8, 1, 29, 1), 0.9, 17, 22273),
    ],
)
def test_counts_follow_the_ascend_rule(rows, columns, frame, sparsity, per_row, in_all):
    sabi = select_sabi(randn(1, 1, rows, columns), sparsity, frame)
    assert (sabi.dtype, sabi.shape) == (torch.uint16, (1, 1, rows, columns))
    counts = (sabi.int() != 0xFFFF).sum(-1)[0, 0]
    assert counts.sum() == in_all
    assert (counts[frame[2] : rows - frame[3]] == per_row).all()


def test_frame_over_budget():
    with pytest.raises(ValueError, match="forces 28 of the 8×8 blocks"):
        select_sabi(randn(1, 1, 8, 8), 0.6, (1, 1, 1, 1))


def test_keeps_the_frame_and_the_best_blocks_in_ascending_order():
    scores = randn(2, 3, 12, 16)
    sabi = select_sabi(scores, 0.4, (2, 1, 1, 2))
    kept = to_blocks(sabi, 16)
    for part in (kept[..., :2], kept[..., -1], kept[:, :, 0], kept[:, :, -2:]):
        assert part.all()
    free, free_scores = kept[:, :, 1:-2, 2:-1], scores[:, :, 1:-2, 2:-1]
    assert (free_scores.where(free, torch.inf).amin(-1) > free_scores.where(~free, -torch.inf).amax(-1)).all()
    assert (sabi.int().diff() >= 0).all()


def test_no_row_is_empty():
    assert to_blocks(select_sabi(randn(1, 1, 3, 3), 0.999), 3).sum(-1).tolist() == [[[1, 1, 1]]]


@pytest.mark.parametrize(
    ("grid", "block_shape", "conditioning", "frame"),
    [
        ((33, 45, 80), (128, 128), (0, 0), (29, 0, 0, 0)),
        ((33, 45, 80), (128, 512), (1, 0), (8, 0, 29, 0)),
        ((33, 45, 80), (128, 256), (1, 1), (15, 15, 29, 29)),
        ((3, 10, 10), (128, 128), (0, 1), (1, 2, 0, 2)),
        ((1, 64, 64), (128, 128), (1, 0), (0, 0, 0, 0)),
    ],
)
def test_auto_frame(grid, block_shape, conditioning, frame):
    assert auto_frame(grid, block_shape, conditioning) == frame


def test_auto_frame_never_raises_nor_starves_the_selection():
    rng = random.Random(0)
    for _ in range(500):
        grid, sparsity = [rng.randint(1, 40) for _ in range(3)], rng.uniform(0, 0.99)
        frame = auto_frame(grid, (128, 512), (rng.randint(0, 2), rng.randint(0, 1)))
        rows, columns = (-(-grid[0] * grid[1] * grid[2] // block) for block in (128, 512))
        budget = plan_budget(rows, columns, sparsity, frame, elastic=True)
        assert budget.frame == frame
        chosen = round(budget.density * rows * columns) - frame.blocks(rows, columns)
        assert budget.density == 1 or chosen >= 0.75 * int(rows * columns * (1 - sparsity))
