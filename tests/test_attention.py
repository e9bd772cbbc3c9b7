import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsevid
from sparsevid import sparse_attention
from tests.support.exact import exact_attention, randn, relative_error, token_mask

PLAIN = {"order": "raster", "ranking": "pooled", "tail": 0}


def clustered(tokens, dim=32):
    """Tokens near 40 centres, in no spatial order."""
    labels = torch.randint(40, (tokens,), generator=torch.Generator().manual_seed(0))
    return 1.3 * randn(3, 1, 2, 40, dim)[:, :, :, labels] + 0.3 * randn(3, 1, 2, tokens, dim, seed=1)


@pytest.mark.parametrize("order", ["content", "tiles", "raster"])
@pytest.mark.parametrize("grid", [(3, 5, 9), (1, 1, 127), (2, 8, 8), (1, 3, 43), (5, 9, 13)])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 7), (5, 3)])
def test_sparsity_zero_is_exact(order, grid, before, after):
    q, k, v = randn(3, 2, 2, before + math.prod(grid) + after, 16)
    out = sparse_attention(q, k, v, grid=grid, sparsity=0, order=order, video_start=before, block_shape=(32, 64))
    assert relative_error(out, exact_attention(q, k, v)[0]) < 1e-5


def test_plain_method_is_pooled_top_k():
    q, k, v = randn(3, 1, 2, 1024, 16)
    scores = q.unflatten(2, (8, 128)).mean(3) @ k.unflatten(2, (8, 128)).mean(3).mT
    mask = token_mask(scores >= scores.topk(2).values[..., -1:], (128, 128), 1024, 1024)
    out = sparse_attention(q, k, v, grid=(4, 16, 16), sparsity=0.75, frame=(0, 0, 0, 0), **PLAIN)
    assert relative_error(out, exact_attention(q, k, v, mask)[0]) < 1e-5


def test_the_tail_is_exact_where_a_group_has_one_key():
    q, k, v = randn(3, 1, 2, 1000, 16)
    k = k[:, :, :32].repeat_interleave(32, 2)[:, :, :1000]
    out = sparse_attention(q, k, v, grid=(10, 10, 10), sparsity=0.9, order="raster")
    assert relative_error(out, exact_attention(q, k, v)[0]) < 1e-5


def test_text_and_conditioning_frames_are_exact():
    q, k, v = randn(3, 1, 2, 8 * 150 + 9, 16)
    out, exact = (
        sparse_attention(q, k, v, grid=(8, 10, 15), sparsity=0.9, conditioning=(1, 1)),
        exact_attention(q, k, v)[0],
    )
    for rows in (slice(150), slice(7 * 150, None)):
        assert relative_error(out[:, :, rows], exact[:, :, rows]) < 1e-5
    assert relative_error(out, exact) > 0.1


def test_the_first_frame_is_a_sink_for_every_query():
    q, k, v = randn(3, 1, 1, 2048, 16)
    v[:, :, 256:] = 0
    assert (sparse_attention(q, k, v, grid=(8, 16, 16), sparsity=0.95, tail=0).norm(dim=-1) > 0).all()


def test_each_part_of_the_method_lowers_the_error():
    q, k, v = clustered(4096)
    exact, steps = exact_attention(q, k, v)[0], ({}, {"tail": 0}, {"order": "tiles"}, PLAIN)
    errors = [relative_error(sparse_attention(q, k, v, grid=(16, 16, 16), sparsity=0.8, **s), exact) for s in steps]
    assert errors[0] < min(errors[1:]) / 1.5


def test_is_deterministic_per_sample_and_head_and_leaves_the_generator_alone():
    (q, k, v), state = randn(3, 2, 2, 1000, 32), torch.get_rng_state()
    both = sparse_attention(q, k, v, grid=(10, 10, 10), sparsity=0.7)
    alone = sparse_attention(q[1:, 1:], k[1:, 1:], v[1:, 1:], grid=(10, 10, 10), sparsity=0.7)
    torch.testing.assert_close(both[1:, 1:], alone)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_extreme_values_stay_finite(dtype):
    q, k, v = randn(3, 1, 2, 1000, 64, dtype=dtype)
    assert sparse_attention(q * 20, k * 20, v.sign() * 6e4, grid=(10, 10, 10), sparsity=0.8).isfinite().all()


def test_75600_tokens():
    q, k, v = clustered(75600, dim=16)[:, :, :1]
    out = sparse_attention(q, k, v, grid=(21, 45, 80), sparsity=0.9)
    assert relative_error(out[:, :, -100:], exact_attention(q[:, :, -100:], k, v)[0]) < 0.1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"grid": (4, 16, 17)}, "does not fit"),
        ({"grid": (64, 16)}, "grid must be"),
        ({"sparsity": 1}, "sparsity must be"),
        ({"frame": (4, 4, 0, 0)}, "forces"),
        ({"oder": "tiles"}, "did you mean 'order'"),
        ({"dense_layers": 2}, "BlitzProcessor only"),
    ],
)
def test_bad_arguments(change, cause):
    with pytest.raises(ValueError, match=cause):
        sparse_attention(*randn(3, 1, 1, 1024, 8), **{"grid": (4, 16, 16), "sparsity": 0.5, **change})


def test_runs_from_a_bare_checkout(tmp_path):
    shutil.copytree(
        Path(sparsevid.__file__).parent, tmp_path / "sparsevid", ignore=shutil.ignore_patterns("*.so", "demo_*")
    )
    script = """
import sys
sys.modules.update(dict.fromkeys(["diffusers", "transformers", "yaml", "triton"]))
import torch, sparsevid, sparsevid.cli.main
q = torch.randn(1, 1, 300, 8)
out = sparsevid.sparse_attention(q, q, q, grid=(3, 10, 10), sparsity=0)
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))
sparsevid.cli.main.main(["info"])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "the C++ kernel was not built" in printed
