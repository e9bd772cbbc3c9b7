"""`sparsevid generate` on a saved toy pipeline of each family."""

import json
import re
import subprocess
from pathlib import Path

import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pytest
from peft import LoraConfig, get_peft_model_state_dict

from sparsevid.generation.videos import Clip
from sparsevid.runtime.router import Router
from tests.support.families import FAMILIES, AllowEverything, family_pipeline, hunyuan_from_image, wan_from_image

SPARSE = ("--sparsity=0.5", "--steps=2", "--min-tokens=0", "--dense-above=1", "--block-shape=32x32", "--guidance=2")
# Allegro's VAE decodes nothing smaller than one tile.
SIZES = {"allegro": (24, 320, 320), "mochi": (7, 64, 64)}
FRAME_RATES = {
    "wan": 16,
    "vace": 16,
    "cogvideox": 8,
    "ltx": 25,
    "mochi": 30,
    "cosmos": 30,
    "allegro": 15,
    "framepack": 30,
}
CASES = [(name, name in ("framepack", "easyanimate-image")) for name in FAMILIES] + [
    ("ltx", True),
    ("ltx2", True),
    ("vace", True),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "with_image"), CASES)
def test_generate(sparsevid_command, name, with_image, monkeypatch):
    pipe = family_pipeline(name)
    if name == "cosmos":  # as published: no guardrail in the folder, and the pipeline makes its own
        pipe.register_modules(safety_checker=None)
        monkeypatch.setattr(f"{type(pipe).__module__}.CosmosSafetyChecker", AllowEverything)
        monkeypatch.setattr(
            "sparsevid.generation.pipeline_spec.is_torchvision_available", lambda: True
        )  # or its stand-in
    pipe.save_pretrained("model")
    iio.imwrite("first.png", np.full((64, 64, 3), 200, np.uint8))
    frames, height, width = SIZES.get(name, (9, 64, 64))
    options = ("--frames", frames, "--height", height, "--width", width, *["--image=first.png"] * with_image)
    result = sparsevid_command("generate", "a cat runs", "--model", "model", *SPARSE, *options, "--traceback")
    assert "back end cpu" in result.out
    meta = iio.immeta("out.mp4", plugin="FFMPEG")
    assert (meta["size"], meta["fps"]) == ((width, height), FRAME_RATES.get(name, 8 if "easy" in name else 24))
    streams = subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-i", "out.mp4"], capture_output=True, text=True).stderr
    assert ("Audio" in streams) == (name == "ltx2")


@pytest.mark.parametrize(
    ("preset", "make"),
    [
        ("wan-i2v", wan_from_image),
        ("wan2.2-i2v", lambda: wan_from_image(experts=2)),
        ("wan2.2-i2v-lightning", lambda: wan_from_image(experts=2)),
        ("hunyuanvideo-i2v", hunyuan_from_image),
    ],
)
def test_a_preset_for_image_to_video(sparsevid_command, monkeypatch, preset, make):
    pipe, seen, attend = make(), [], Router.attend
    pipe.save_pretrained("model")
    if "lightning" in preset:
        pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
        pipe.save_lora_weights("lora", get_peft_model_state_dict(pipe.transformer))
        monkeypatch.setattr("sparsevid.generation.weights._location", lambda *_: ("lora", {}))
    monkeypatch.setattr(Router, "attend", lambda self, call, *rest: seen.append(call) or attend(self, call, *rest))
    iio.imwrite("first.png", np.full((256, 128, 3), 200, np.uint8))
    command = ("generate", "a cat", "--config", preset, "--model=model", "--area=8192", "--frames=17", "--steps=4")
    assert "needs --image" in sparsevid_command(*command).err
    flags = ("--image", "first.png", "--sparsity", 0.5, "--min-tokens", 0, "--block-shape", "32x32", "--traceback")
    assert re.search("17 frames of 64x128.*back end cpu", sparsevid_command(*command, *flags).out)
    assert {call.samples[0].layout.videos[0].given for call in seen} == {(1, 0)}
    if "lightning" in preset:  # the levels that its LoRAs were distilled at, each with one pass of two layers
        assert [call.samples[0].noise for call in seen[::2]] == pytest.approx([1, 0.9375, 0.8333, 0.625], abs=1e-3)


def test_a_size_that_the_model_cannot_make_is_named(sparsevid_command):
    family_pipeline("cogvideox").save_pretrained("model")
    result = sparsevid_command(
        "generate", "a cat", "--model", "model", *SPARSE, "--height", 72, "--width", 64, "--frames", 9
    )
    assert "cannot make a video of height 72, width 64, frames 9" in result.err.splitlines()[-1]


@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_a_video_is_redone_as_far_as_its_strength_says(sparsevid_command, name):
    family_pipeline(name).save_pretrained("model")
    Clip(np.full((11, 96, 64, 3), 90, np.uint8), 8).save(Path("in.mp4"))
    size = ("--width", 64) if name == "wan" else ("--width", 64, "--height", 96)
    command = ("generate", "a cat", "--model", "model", *SPARSE, "--steps", 4, *size, "--video", "in.mp4", "--json")
    calls = [
        json.loads(sparsevid_command(*command, "--strength", x, "--traceback").out)["sparse_calls"] for x in (0.5, 1)
    ]
    assert 2 * calls[0] == calls[1] > 0
    assert iio.imread("out.mp4", plugin="FFMPEG").shape == (9, 96, 64, 3)


@pytest.mark.parametrize("name", ["cosmos", "kandinsky5"])
def test_a_pipeline_that_needs_torchvision_names_the_extra(sparsevid_command, name, monkeypatch):
    monkeypatch.setattr("sparsevid.generation.pipeline_spec.is_torchvision_available", lambda: False)
    pipe = family_pipeline(name)
    if name == "cosmos":
        pipe.register_modules(safety_checker=None)
    else:  # as published
        pipe.register_to_config(tokenizer=("transformers", "Qwen2VLProcessor"))
    pipe.save_pretrained("model")
    result = sparsevid_command("generate", "a cat runs", "--model", "model")
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert "needs torchvision: pip install 'sparsevid[vision]'" in result.err
