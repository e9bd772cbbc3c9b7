import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from sparsevid import BlitzProcessor, Settings
from sparsevid.ablation.store import run_id
from sparsevid.ablation.sweep import read_sweep
from sparsevid.generation import quality
from sparsevid.generation.demo import DEMO_MODEL
from sparsevid.generation.renderer import Renderer
from sparsevid.recipes.config import PRESETS
from tests.support.exact import randn

HOSTILE = "=1+1 <script>alert('red')</script> ../{{ 7*7 }}"
QUICK = {"frames": 5, "steps": 3, "height": 64, "width": 64, "min_tokens": 0, "block_shape": [32, 32]}


def write_sweep(**changes):
    Path("sweep.yaml").write_text(
        yaml.safe_dump({"prompts": ["a red circle"], "sparsity": [0.3, 0.8], **QUICK, **changes})
    )
    return "ablate", "sweep.yaml", "--output", "results"


def rows():
    with Path("results/results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def renders(monkeypatch):
    """The renders so far; the third is interrupted."""
    calls, render = [], Renderer.render

    def counted(self, prompt, seed):
        calls.append(prompt)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return render(self, prompt, seed)

    monkeypatch.setattr(Renderer, "render", counted)
    return calls


def test_outputs_keep_a_prompt_as_text_and_survive_a_failed_run(sparsevid_command):
    grids = [{"sparsity": [0.3, 0.8]}, {"sparsity": 0.9, "frame": [3, 0, 0, 0]}]
    result = sparsevid_command(*write_sweep(prompts=[HOSTILE], model=str(DEMO_MODEL), sweep=grids), "--min-psnr", 10)
    low, high, failed = rows()
    assert (low["format"], low["prompt"], low["error"]) == ("1", "'" + HOSTILE, "")
    assert float(low["psnr"]) > float(high["psnr"])
    assert float(low["density"]) > float(high["density"])
    assert all(float(high[name]) > 0 for name in ("ssim", "flicker", "speedup", "attention_speedup", "peak_memory_mb"))
    assert "forces" in failed["error"]
    page = Path("results/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(&#39;red&#39;)&lt;/script&gt; ../{{ 7*7 }}" in page
    assert set(re.findall(r'src="([^;]*)', page)) == {"data:image/png", "data:video/mp4"}
    assert all(re.fullmatch(r"[0-9a-f]{16}[.a-z4]+", path.name) for path in Path("results/videos").iterdir())
    fastest = max((low, high), key=lambda row: float(row["speedup"]))
    assert f"Fastest at 10 dB or more: sparsity={fastest['sparsity']}" in result.out
    assert BlitzProcessor.from_config("results/best.yaml").settings.sparsity == float(fastest["sparsity"])
    assert "5 frames of 64x64" in sparsevid_command("generate", "red", "--config", "results/best.yaml").out


def test_resumes_without_redoing_a_run_and_refuses_to_mix(sparsevid_command, renders):
    shutil.copytree(DEMO_MODEL, "model")
    command = write_sweep(model="model")
    assert sparsevid_command(*command).code == 130
    assert sparsevid_command(*command).code == 0
    assert (len(renders), len(rows())) == (4, 2)
    first = rows()
    assert "No setting reaches 200 dB" in sparsevid_command(*command, "--min-psnr", 200).out
    assert (len(renders), rows()) == (4, first)
    assert "another steps (3, now 4)" in sparsevid_command(*command, "--steps", 4).err
    scheduler = Path("model/scheduler/scheduler_config.json")
    scheduler.write_text(json.dumps({**json.loads(scheduler.read_text()), "shift": 2.0}))
    assert "another model" in sparsevid_command(*command).err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sparsty": 0.5}, "did you mean 'sparsity'"),
        ({"sweep": {"order": ["content", "tile"]}}, "did you mean 'tiles'"),
        ({"sweep": {"steps": [1, 2]}}, "a setting to sweep cannot be 'steps'"),
        ({"sparsity": [0.5, 1.5]}, "sparsity must be"),
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": ["a cat"]}, "does not know 'cat'"),
    ],
)
def test_a_bad_sweep_is_reported_before_anything_happens(sparsevid_command, changes, cause):
    assert cause in sparsevid_command(*write_sweep(**changes)).err
    assert not Path("results").exists()


def test_a_folder_with_other_files_is_refused(sparsevid_command):
    Path("results").mkdir()
    Path("results/results.csv").write_text("precious")
    assert "holds other files" in sparsevid_command(*write_sweep()).err


def test_sparsities_and_tolerances_make_one_list(sparsevid_command):
    write_sweep(tolerance=[0.1], sweep=[{}, {"tolerance": 0.2, "tail": [0, 16]}])
    sweep = read_sweep("sweep.yaml", {})
    aims = [(settings.sparsity, settings.tolerance, settings.tail) for settings in sweep.settings]
    assert aims == [(0.3, None, "auto"), (0.8, None, "auto"), (None, 0.1, "auto"), (None, 0.2, 0), (None, 0.2, 16)]


def test_a_tolerance_is_swept_and_saved(sparsevid_command):
    result = sparsevid_command(*write_sweep(sweep={"tolerance": 0.2}, frames=29), "--min-psnr", 1)
    (row,) = rows()
    assert (row["sparsity"], row["tolerance"]) == ("", "0.2")
    assert 0.05 < float(row["attention_error"]) < 0.4
    assert "or more: tolerance=0.2" in result.out
    assert BlitzProcessor.from_config("results/best.yaml").settings.tolerance == 0.2


def test_a_folder_of_the_first_releases_demo_model_resumes(sparsevid_command, renders):
    command, manifest = write_sweep(sparsity=[0.3]), Path("results/sweep.json")
    sparsevid_command(*command)
    stored, first = json.loads(manifest.read_text()), rows()
    stored["identity"]["model"] = "34bb4fb2aad97c10"
    manifest.write_text(json.dumps(stored))
    assert sparsevid_command(*command).code == 0
    assert (len(renders), rows()) == (2, first)


def test_runs_keep_the_ids_of_format_1():
    chosen = (None, Settings(), Settings(0.8, block_shape=(32, 32), tail=0))
    assert [run_id("a red circle", 0, settings) for settings in chosen] == [
        "58e7b10f3c218a99",
        "bbed2491f4b620bb",
        "1cf4e19dc48bb77b",
    ]


def test_shipped_sweeps():
    counts = {path.stem: len(read_sweep(path.stem, {}).settings) for path in (PRESETS / "sweeps").iterdir()}
    assert counts == {"demo": 6, "defaults": 10, "video": 4}


def test_measures():
    dense = np.full((4, 16, 16, 3), 100, np.uint8)
    blinking = dense + np.array([0, 10, 0, 10], np.uint8)[:, None, None, None]
    assert quality.psnr(dense, dense + 10) == pytest.approx(20 * np.log10(25.5))
    assert (quality.psnr(dense, dense), quality.ssim(dense, dense)) == (np.inf, 1)
    assert (quality.flicker(dense, dense - 10), quality.flicker(dense, blinking)) == (0, 10)


@pytest.mark.downloads
def test_perceptual_distance_grows_with_the_damage():
    distance, noise = quality.PerceptualDistance(), randn(1, 64, 64, 3).numpy()
    dense = np.broadcast_to(np.linspace(50, 200, 64)[:, None, None], noise.shape)
    little, much = (
        distance(dense.astype(np.uint8), (dense + n * noise).clip(0, 255).astype(np.uint8)) for n in (1, 40)
    )
    assert 0 < little < much
