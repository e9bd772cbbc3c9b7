"""`generate --cache`."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from packaging.version import Version

from sparsevid.generation.renderer import DENSE, Renderer
from sparsevid.recipes.recipe import parse_cache, parse_values, split_values
from tests.support.flags import QUICK
from tests.support.pipelines import wan_pipeline

CACHES = ["first-block:0.9", "taylorseer:3", "mag:0.9", "sea:1", "pab", "faster", "cache-dit:0.9"]
KNOWS_BRANCHES = Version(diffusers.__version__) >= Version("0.44")


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("model", [("--model", "wan"), pytest.param((), marks=pytest.mark.slow)], ids=["wan", "demo"])
def test_a_cache_skips_steps_says_how_many_and_keeps_nothing_between_videos(sparsevid_command, model, cache):
    wan_pipeline(experts=2).save_pretrained("wan")
    command = ("generate", "a red circle", *model, *QUICK, "--steps", 16, "--sparsity", 0.5, "--json")
    batch = sparsevid_command(*command, "--cache", cache, "--seeds", "1,0")
    if cache == "sea:1" and not model:
        assert "no sea cache" in batch.err
    elif cache in ("pab", "faster") and model and not KNOWS_BRANCHES:
        assert "would mix up this model's two passes of guidance" in batch.err
    else:
        assert batch.code == 0, batch.err
        second = json.loads(batch.out.splitlines()[1])
        alone = json.loads(sparsevid_command(*command, "--cache", cache).out)
        assert Path(second["video"]).read_bytes() == Path(alone["video"]).read_bytes()
        # Each skipped step saves all of its calls, or all but the first block's; for cache-dit, the first of each kind.
        passes, layers = (2, 2) if model else (1, 5)
        saved = 16 * passes * layers - alone["sparse_calls"] - sum(alone["dense_reasons"].values())
        each = passes * (layers - {"first-block:0.9": 1, "cache-dit:0.9": 1 if model else 2}.get(cache, 0))
        assert alone["skipped_steps"] == round(saved / each) > 0


def test_the_line_tells_of_the_skipped_steps(sparsevid_command):
    printed = sparsevid_command("generate", "red", *QUICK, "--steps", 10, "--cache", "TaylorSeerCache:3").out
    assert "the cache skipped 5 of 10 steps" in printed


def test_each_cache_comes_off_whole():
    options = {"frames": "5", "steps": "12", "height": "64", "width": "64"}
    renderer = Renderer(split_values(parse_values(options))[1], torch.device("cpu"))

    def frames(cache):
        renderer.use(DENSE, parse_cache(cache))
        return renderer.render("red", 0).clip.frames

    stock = frames("none")
    for cache in CACHES[:3] + CACHES[4:]:
        assert not np.array_equal(frames(cache), stock), cache
        assert np.array_equal(frames("none"), stock), cache
