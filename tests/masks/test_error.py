"""The error that the method leaves, what each part takes off it, and how a call measures it."""

import pytest
import torch

from sparsevid import sparse_attention
from sparsevid.masks.sampling import sample_moments
from sparsevid.masks.stages import Stages
from sparsevid.masks.tail import describe_runs
from tests.support.calls import attend
from tests.support.exact import clustered, covariances, exact_attention, randn, relative_error, standard_error

GRID = (16, 16, 16)


def error_of(q, k, v, sparsity=0.8, **settings):
    return relative_error(
        sparse_attention(q, k, v, grid=GRID, sparsity=sparsity, **settings), exact_attention(q, k, v)[0]
    )


def smooth(seed=0):
    """Tokens on a curved sheet, in no spatial order, as a learned model's are."""
    place = torch.rand(4096, 3, generator=torch.Generator().manual_seed(seed))
    k, v = (place @ (4 * randn(2, 1, 2, 3, 32, seed=seed)) + 6 * randn(2, 1, 2, 1, 32, seed=seed + 1)).sin()
    noise = 0.2 * randn(3, 1, 2, 4096, 32, seed=seed + 2)
    return 2 * k + noise[0], k + noise[1], v + noise[2]


@pytest.mark.parametrize(
    "without", [{"tail": 0}, {"order": "tiles"}, {"ranking": "pooled"}, {"block_shape": (128, 128)}]
)
def test_each_part_of_the_method_lowers_the_error(without):
    assert error_of(*clustered(4096)) < error_of(*clustered(4096), **without) / 1.3


def test_the_tail_s_correction_lowers_the_error(monkeypatch):
    corrected = error_of(*smooth())
    monkeypatch.setattr("sparsevid.masks.tail._pooled_covariances", lambda *_: torch.zeros(2, 2, 32, 32))
    assert corrected < error_of(*smooth()) / 1.2


def test_the_tail_s_covariances_are_those_within_the_runs():
    q, k, v = randn(3, 1, 2, 2000, 8) + 50
    v = v + 2 * k.roll(1, 3)
    in_runs = k[0], v[0], torch.arange(2000).expand(2, -1), 32
    statistics = Stages.run_statistics(*in_runs, sample_moments(q[0], k[0]).query_moment * 0.01**2)
    tail = describe_runs(statistics, *in_runs, 0.01, False).tail
    for ours, expected in zip(tail[3:], covariances(k, v, 32), strict=True):
        assert relative_error(ours, expected) < 0.05


@pytest.mark.parametrize("length", [20, 32, 3200])
@pytest.mark.parametrize("share", [1, 0.1])
@pytest.mark.parametrize(
    "blocks", [{}, {"block_shape": (128, 128), "tail": 64}, {"block_shape": (128, 256), "tail": 128}]
)
@pytest.mark.slow
def test_an_outlier_key(length, share, blocks):
    """Whether all queries lean towards it, or only some."""
    (q, k, v), direction = clustered(4096, dim=64, centres=64), torch.nn.functional.normalize(randn(64, seed=5), dim=0)
    q[:, :, : int(4096 * share)] += 3 * direction
    usual = error_of(q, k, v, 0.5, **blocks)
    k[:, :, 3000] = length * direction
    assert error_of(q, k, v, 0.5, **blocks) < 1.5 * usual


@pytest.mark.slow
@pytest.mark.parametrize("factor", [10, 1000])
@pytest.mark.parametrize("which", [0, 2], ids=["queries", "values"])
def test_outlier_tokens(which, factor):
    tensors = smooth()
    usual = error_of(*tensors)
    tensors[which][:, :, 500::1000] *= factor
    assert error_of(*tensors) < 1.3 * usual


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("factor", [50, 1 / 50])
def test_an_outlier_channel(factor, dtype):
    q, k, v = clustered(4096, dim=64, centres=64).to(dtype)
    usual = error_of(q, k, v)
    k[..., 5] *= factor
    q[..., 5] /= factor
    assert error_of(q, k, v) < 1.15 * usual


def test_a_large_mean_key():
    q, k, v = smooth()
    assert error_of(q, k + 30, v) < 1.1 * error_of(q, k, v)


def test_an_accelerator_s_bf16_estimates_leave_the_same_error(monkeypatch):
    q, k, v = (x.bfloat16() for x in smooth())
    in_fp32 = error_of(q, k, v, backend="reference")
    for module in ("masks.halving", "masks.scores", "masks.tail"):
        monkeypatch.setattr(f"sparsevid.{module}.estimate_dtype", lambda _: torch.bfloat16)
    assert in_fp32 != error_of(q, k, v, backend="reference") < 1.1 * in_fp32


@pytest.mark.parametrize("aim", [{"sparsity": 0.8}, {"sparsity": 0.95, "tail": 0}, {"tolerance": 0.05}])
def test_a_call_measures_its_error(aim):
    q, k, v = (torch.cat(x, 1) for x in zip(*map(smooth, range(3)), strict=True))
    out, stats = attend(q, k, v, (15, 16, 16), video_start=200, **aim)
    assert stats.error == pytest.approx(standard_error(out, exact_attention(q, k, v)[0], v), rel=0.25)
    stats.reset()
    assert stats.error is None


@pytest.mark.parametrize("tolerance", [0.03, 0.06])
@pytest.mark.parametrize(
    "settings", [{}, {"tail": 0}, {"block_shape": (64, 128), "tail": 16}, {"conditioning": (1, 0), "video_start": 190}]
)
@pytest.mark.slow
def test_a_tolerance_is_met_and_spent(tolerance, settings):
    q, k, v = (torch.cat(x, 1) for x in zip(*map(smooth, range(3)), strict=True))
    out = sparse_attention(q, k, v, grid=(15, 20, 13), tolerance=tolerance, **settings)
    assert 0.6 < standard_error(out, exact_attention(q, k, v)[0], v) / tolerance < 1.3


def test_a_tolerance_holds_across_chunks(monkeypatch):
    monkeypatch.setattr("sparsevid.ops.backend.Backend.max_scores", 3000)
    monkeypatch.setattr("sparsevid.masks.tolerance.CACHED_LOGITS", 1)
    q, k, v = smooth()
    out = sparse_attention(q, k, v, grid=GRID, tolerance=0.03)
    assert 0.6 < standard_error(out, exact_attention(q, k, v)[0], v) / 0.03 < 1.3


def test_each_sample_spends_what_it_needs_and_noise_runs_dense():
    q, k, v = (torch.cat(pair) for pair in zip(randn(3, 1, 2, 4096, 32), smooth(), strict=True))
    out, stats = attend(q, k, v, GRID, tolerance=0.05)
    assert (stats.sparse_calls, stats.dense_reasons) == (1, {"tolerance needs every block": 1})
    assert stats.density < 0.3
    assert torch.equal(out[:1], torch.nn.functional.scaled_dot_product_attention(q[:1], k[:1], v[:1]))
    assert torch.equal(out, sparse_attention(q, k, v, grid=GRID, tolerance=0.05))


@pytest.mark.parametrize("aim", [{"sparsity": 0.8}, {"tolerance": 0.05}])
@pytest.mark.parametrize("grid", [(1, 3, 11), (3, 10, 10)])
def test_zeros_and_nan(aim, grid):
    q, k, v = randn(3, 1, 2, grid[0] * grid[1] * grid[2], 16)
    assert not sparse_attention(q * 0, k * 0, v * 0, grid=grid, **aim).any()
    q[0, 0, 0, 0] = torch.nan
    out = sparse_attention(q, k, v, grid=grid, **aim)
    assert out[0, 0, 0].isnan().all()
    assert out[0, 0, 1:].isfinite().all()
    assert out[0, 1].isfinite().all()
