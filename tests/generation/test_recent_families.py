"""`generate` and `ablate` on modular pipelines, and on the newer classic ones."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import diffusers
import imageio.v3 as iio
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict

from sparsevid.generation.renderer import clip_of
from sparsevid.generation.videos import Clip, _write_wav
from tests.support.recent_families import save_family

SPARSE = ("--sparsity", 0.5, "--steps", 3, "--min-tokens", 0, "--dense-above", 1, "--block-shape", "32x32")
SIZE = ("--height", 64, "--width", 64)


@pytest.fixture(scope="module")
def h3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h3")
    return SimpleNamespace(folder=folder, pipe=save_family("h3", folder))


@pytest.fixture
def generate(sparsevid_command, h3):
    iio.imwrite("wide.png", np.random.default_rng(0).integers(0, 255, (32, 96, 3), np.uint8))

    def run(*options, model=h3.folder):
        return sparsevid_command("generate", "a cat runs", "--model", model, *SPARSE, "--json", *options)

    return run


def stats_of(result):
    assert result.code == 0, result.err
    return json.loads(result.out)


def sound_of(path):
    with av.open(path) as file:
        return np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1), file.streams.audio[0].rate


@pytest.mark.parametrize(
    ("name", "options", "frames", "fps"),
    [
        ("pan2", ("--frames", 9, "--guidance", 2, "--fps", 12), 9, 12),
        ("pan2", ("--frames", 9, "--image", "wide.png", "--cache", "first-block:0.01"), 9, 24),
        ("anyflow", ("--frames", 9), 9, 16),
        ("helios", ("--frames", 33), 33, 24),
        ("chronoedit", ("--image", "wide.png"), 5, 16),
        ("motif", ("--frames", 9, "--guidance", 3), 9, 24),
        ("cosmos3", ("--frames", 9), 9, 24),
    ],
)
def test_generate(generate, name, options, frames, fps):
    save_family(name)
    stats = stats_of(generate(*SIZE, *options, "--traceback", model="model"))
    assert stats["sparse_calls"] > 0
    assert set(stats["dense_reasons"]) == {"early layer"}
    assert iio.imread("out.mp4", plugin="FFMPEG").shape == (frames, 64, 64, 3)
    assert iio.immeta("out.mp4", plugin="FFMPEG")["fps"] == fps


def test_h3_writes_what_its_pipeline_makes_sound_and_all(generate, h3):
    stats_of(generate(*SIZE, "--sparsity", 1e-9))
    size = {"height": 64, "width": 64, "num_inference_steps": 3}
    stock = h3.pipe(prompt="a cat runs", **size, generator=torch.Generator().manual_seed(0), output_type="np")
    frames, sound = (stock.get("videos")[0] * 255).round().astype(np.uint8), stock.get("audio")[0].numpy()
    Clip(frames, 24, (sound, 8000)).save(Path("stock.mp4"))
    written, expected = (iio.imread(name, plugin="FFMPEG").astype(float) for name in ("out.mp4", "stock.mp4"))
    assert written.shape == (124, 64, 64, 3)
    assert np.abs(written - expected).mean() < 0.2 * expected.std()
    (samples, rate), (expected_samples, _) = sound_of("out.mp4"), sound_of("stock.mp4")
    assert (len(samples), rate) == (2, 8000)
    assert samples.shape[1] / rate == pytest.approx(124 / 24, abs=0.2)
    assert np.abs(samples - expected_samples).mean() < 0.2 * expected_samples.std()


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (("--image", "wide.png", "--last-image", "wide.png"), (160, 64)),
        (("--last-image", "wide.png", "--height", 32), (96, 32)),
        (("--image", "wide.png", "--area", 96 * 32), (96, 32)),
    ],
)
def test_h3_takes_the_shape_of_its_key_frames(generate, options, size):
    assert stats_of(generate(*options))["sparse_calls"] == 2
    assert iio.immeta("out.mp4", plugin="FFMPEG")["size"] == size


def test_h3_loads_only_the_transformer_that_its_inputs_need(generate, h3):
    """The one for references has three layers."""
    shutil.copytree(h3.folder, "model")
    (Path("model/transformer") / "diffusion_pytorch_model.safetensors").write_bytes(b"cut short")
    _write_wav(Path("Voice.WAV"), np.sin(np.arange(24000) / 9)[None] / 2, 8000)
    references = ("--reference", "wide.png", "--reference", "Voice.WAV", "--frames", 124)
    assert stats_of(generate(*SIZE, *references, "--traceback", model="model"))["sparse_calls"] == 4
    assert "Unable to load transformer" in generate(*SIZE, model="model").err.splitlines()[-1]


def test_the_recipe_of_references_makes_the_same_video(generate, sparsevid_command):
    stats_of(generate(*SIZE, "--reference", "wide.png", "--frames", 124))
    assert sparsevid_command("generate", "--config", "out.mp4.yaml").code == 0
    assert Path("out.mp4").read_bytes() == Path("out-2.mp4").read_bytes()


def test_h3_takes_a_shift_and_a_lora(generate, h3):
    def run(*options):
        stats = stats_of(generate(*SIZE, "--steps", 9, "--dense-above", "auto", *options))
        return stats["dense_reasons"]["warm-up"], Path(stats["video"]).read_bytes()

    transformer = diffusers.AutoModel.from_pretrained(str(h3.folder), subfolder="transformer")
    transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    h3.pipe.save_lora_weights("lora", transformer_lora_layers=get_peft_model_state_dict(transformer))
    plain, shifted, adapted = run(), run("--flow-shift", 3), run("--lora", "lora")
    assert (plain[0], shifted[0]) == (4, 2)
    assert plain[1] != adapted[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--guidance", 3), "does not take --guidance"),
        (("--negative-prompt", "blur"), "does not take --negative-prompt"),
        (("--fps", 30), "sound for 24 frames a second"),
        (("--sigmas", "1,0.5,0.2"), "takes no --sigmas"),
        (("--cache", "first-block"), "cache"),
        (("--cache", "mag"), "cache"),
        (("--cache", "cache-dit"), "only classic pipelines"),
        (("--offload", "sequential"), "use --offload group"),
        (("--reference", "wide.png"), "needs --frames"),
        (("--reference", "notes.txt", "--frames", 124), "an image, a video or a sound"),
        (("--reference", "wide.png", "--image", "wide.png", "--frames", 124), "--image with --reference"),
        (("--frames", 9), "between 5.0 and 15.0 seconds"),
    ],
)
def test_what_h3_cannot_do_is_named(generate, options, cause):
    result = generate(*SIZE, *options)
    assert result.code == 1
    assert cause in result.err.splitlines()[-1]


def test_a_pipelines_safety_checker_stays_on(generate):
    pipe = save_family("pan2")
    pipe.update_components(enable_safety_checker=True)
    pipe.save_pretrained("model")
    result = generate(*SIZE, model="model")
    assert result.code == 1
    assert "guardrail" in result.err.splitlines()[-1]


def test_compare_and_ablate_run_h3_with_its_sound(generate, sparsevid_command, h3):
    assert stats_of(generate(*SIZE, "--compare"))["psnr"] > 20
    Path("sweep.yaml").write_text("prompts: [a cat runs]\nsweep:\n  sparsity: [0.5, 0.8]\n")
    result = sparsevid_command(
        "ablate", "sweep.yaml", "--model", h3.folder, *SPARSE[2:], *SIZE, "-o", "sweep", "--traceback"
    )
    assert result.code == 0, result.err
    runs = [json.loads(path.read_text()) for path in Path("sweep/runs").iterdir()]
    assert [run["error"] for run in runs] == [None] * 3
    videos = [path for path in Path("sweep/videos").glob("*.mp4") if "difference" not in path.name]
    assert [sound_of(path)[1] for path in [*videos, "out.mp4"]] == [8000] * 4


def test_kandinsky_6s_sound_has_one_channel():
    from diffusers.pipelines.kandinsky6.pipeline_output import Kandinsky6TI2VAPipelineOutput

    output = Kandinsky6TI2VAPipelineOutput(frames=np.zeros((1, 3, 8, 8, 3)), audio=np.zeros((1, 500), np.float32))
    samples, rate = clip_of(SimpleNamespace(audio_sample_rate=44100), output, 24).sound
    assert (samples.shape, rate) == ((1, 500), 44100)
