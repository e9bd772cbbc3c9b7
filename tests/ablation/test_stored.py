"""What 0.2 stored keeps its meaning. format_2/ holds a results folder and two recipes that it wrote."""

import shutil
from pathlib import Path

import pytest
import yaml

from sparsevid import BlitzProcessor, Settings
from sparsevid.recipes.config_files import read_config, with_published_values
from sparsevid.recipes.recipe import split_values
from tests.support.sweeps import rows

STORED = Path(__file__).parent / "format_2"
SMALL = {"block_shape": (32, 32), "min_tokens": 0}
TINY = ("--frames", 5, "--height", 64, "--width", 64, "--min-tokens", 0)


def test_a_results_folder_opens_whole_and_its_default_is_not_taken_for_today_s(sparsevid_command):
    shutil.copytree(STORED / "results", "results")
    stored, before = rows(), {path: path.read_bytes() for path in Path("results/runs").iterdir()}
    sweep = {"prompts": "a red circle", "frames": 5, "steps": 3, "height": 64, "width": 64}
    Path("sweep.yaml").write_text(yaml.safe_dump({**sweep, "min_tokens": 0, "block_shape": "32x32"}))
    for _ in range(2):
        result = sparsevid_command("ablate", "sweep.yaml", "-o", "results")
        new, *earlier = rows()
        assert (new["sparsity"], new["tolerance"], new["dense_above"]) == ("", "0.02", "auto")
        expected = [stored[0], stored[1] | {"dense_above": "model"}]
        assert [{name: row[name] for name in stored[0]} for row in earlier] == expected
    assert "sparsity=0.5 block_shape=32x32 min_tokens=0" in result.out
    assert "tolerance=0.2 block_shape=32x32 dense_above=model dense_layers=1 min_tokens=0" in result.out
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_results_folder_opens_though_its_preset_has_changed(sparsevid_command):
    shutil.copytree(STORED / "results", "results")
    stored, changed = rows(), ("ablate", "-o", "results", *TINY, "--steps", 7)
    result = sparsevid_command(*changed, "--report-only")
    assert result.code == 0
    assert "other versions made all" in result.out
    assert [row["psnr"] for row in rows()] == [row["psnr"] for row in stored]
    assert "3 steps" in Path("results/report.html").read_text(encoding="utf-8")
    assert "another steps (3, now 7)" in sparsevid_command(*changed).err


@pytest.mark.parametrize("file", ["tolerance.mp4.yaml", "best.yaml"])
def test_a_stored_tolerance_keeps_its_dense_warm_up_and_first_layer(file):
    expected = Settings(tolerance=0.2, dense_above="model", dense_layers=1, **SMALL)
    assert BlitzProcessor.from_config(STORED / file).settings == expected


@pytest.mark.parametrize("name", ["sparsity", "tolerance"])
def test_a_recipe_runs_the_same_calls_dense(sparsevid_command, name):
    recipe = STORED / f"{name}.mp4.yaml"
    assert sparsevid_command("generate", "--config", recipe, "-o", "again.mp4").code == 0
    old, new = (yaml.safe_load(path.read_text())["stats"] for path in (recipe, Path("again.mp4.yaml")))
    assert new["dense_reasons"] == old["dense_reasons"] == {"warm-up": 5, "early layer": 2}


@pytest.mark.parametrize(
    ("model", "meant"),
    [
        ("Wan2.1-T2V-1.3B-Diffusers", {"guidance": 5, "flow_shift": 3}),
        ("SkyReels-V2-T2V-14B-720P-Diffusers", {"height": 544, "width": 960, "frames": 97, "flow_shift": 8}),
    ],
)
def test_a_stored_file_does_not_take_the_makers_values_that_came_later(tmp_path, model, meant):
    stored = yaml.safe_load((STORED / "best.yaml").read_text())
    kept = {name: value for name, value in stored.items() if name not in meant}
    (tmp_path / "best.yaml").write_text(yaml.safe_dump({**kept, "model": f"maker/{model}"}))
    generation = with_published_values(split_values(read_config(tmp_path / "best.yaml"))[1])
    assert {name: getattr(generation, name) for name in meant} == meant


def test_a_batch_resumes_over_a_stored_video(sparsevid_command):
    shutil.copy(STORED / "sparsity.mp4.yaml", "out-seed0.mp4.yaml")
    Path("out-seed0.mp4").write_text("finished")
    flags = [*TINY, "--steps", 3, "--block-shape", "32x32", "--seeds", "0,1"]
    assert "Kept out-seed0.mp4" in sparsevid_command("generate", "a red circle", *flags, "--sparsity", 0.5).out
    assert "Kept" not in sparsevid_command("generate", "a red circle", *flags).out


def test_a_recipe_of_today_keeps_its_tightened_warm_up(sparsevid_command):
    flags = [*TINY, "--steps", 2, "--dense-layers", 1]
    sparsevid_command("generate", "a red circle", *flags)
    assert BlitzProcessor.from_config("out.mp4.yaml").settings == Settings(dense_layers=1, min_tokens=0)
    Path("later.yaml").write_text("format: 3")
    assert "in format 3" in sparsevid_command("generate", "red", "--config", "later.yaml").err
