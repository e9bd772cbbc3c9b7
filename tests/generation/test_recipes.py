"""`sparsevid generate` with the options of real recipes, and the recipe that it saves."""

import argparse
import functools
import json
import resource
import subprocess
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import torch
import yaml
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from peft import LoraConfig, get_peft_model_state_dict

from sparsevid.cli.flags import configured_values
from sparsevid.generation.input_files import read_image
from sparsevid.generation.renderer import DENSE, Renderer
from sparsevid.generation.videos import Clip
from sparsevid.recipes.recipe import parse_values, split_values
from tests.support.exact import randn
from tests.support.models import TOYS
from tests.support.pipelines import wan_pipeline

SIZE = {"frames": "5", "steps": "4", "height": "64", "width": "64"}
QUICK = (*(f"--{name}={value}" for name, value in SIZE.items()), "--min-tokens=0", "--block-shape=32x32")


def renderer_for(**options):
    renderer = Renderer(split_values(parse_values(SIZE | options))[1], torch.device("cpu"))
    renderer.use(DENSE)
    return renderer


def save_lora(name, seed):
    pipe = wan_pipeline()
    torch.manual_seed(seed)
    pipe.transformer.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=["to_v"], init_lora_weights=False))
    weights = get_peft_model_state_dict(pipe.transformer)
    pipe.save_lora_weights(name, weights)
    return weights["blocks.0.attn1.to_v.lora_B.weight"] @ weights["blocks.0.attn1.to_v.lora_A.weight"]


@pytest.mark.usefixtures("sparsevid_command")
def test_each_lora_reaches_its_experts_at_its_scale():
    wan_pipeline(experts=2).save_pretrained("wan")
    both, high, low = (save_lora(name, seed) for seed, name in enumerate(("both", "high", "low")))
    loras = ["both:0.5", "high@high", "low/pytorch_lora_weights.safetensors:2@low"]
    pipe, x, stock = renderer_for(model="wan", lora=loras).pipe, randn(3, 32), TOYS["wan"]().model
    for expert, change in ((pipe.transformer, 0.5 * both + high), (pipe.transformer_2, 0.5 * both + 2 * low)):
        torch.testing.assert_close(expert.blocks[0].attn1.to_v(x), stock.blocks[0].attn1.to_v(x) + x @ change.T)


@pytest.mark.usefixtures("sparsevid_command")
@pytest.mark.parametrize("model", ["wan", None])
@pytest.mark.parametrize(
    ("options", "noise"),
    [
        ({"flow_shift": "12"}, [1, 36 / 37, 12 / 13, 0.8]),
        ({"sigmas": "1, 0.9, 0.3, 0"}, [1, 0.9, 0.3]),
        ({"sigmas": "1,0.5", "flow_shift": "3"}, [1, 0.75]),
        ({"solver": "euler", "flow_shift": "5"}, [1, 15 / 16, 5 / 6, 5 / 8]),
        ({"solver": "unipc", "flow_shift": "5"}, [1, 15 / 16, 5 / 6, 5 / 8]),
    ],
)
def test_the_model_sees_the_noise_levels(model, options, noise):
    wan_pipeline().save_pretrained("wan")
    renderer, seen = renderer_for(**options, **({"model": model} if model else {})), {}
    renderer.use(DENSE, observer=lambda each: seen.setdefault(each.call.samples[0].noise))
    renderer.render("a red circle", 0)
    assert list(seen) == pytest.approx(noise, abs=2e-3)


@pytest.mark.usefixtures("sparsevid_command")
def test_each_solver_gives_its_own_video():
    wan_pipeline().save_pretrained("wan")
    videos = [
        renderer_for(model="wan", solver=name).render("a cat", 0).clip.frames for name in ("euler", "unipc", "dpm")
    ]
    assert len({video.tobytes() for video in videos}) == 3
    assert np.array_equal(videos[1], renderer_for(model="wan").render("a cat", 0).clip.frames)


def test_the_second_expert_gets_its_own_guidance(sparsevid_command):
    wan_pipeline(experts=2).save_pretrained("wan")
    for second in (4, 2):
        sparsevid_command("generate", "a cat", "--model", "wan", *QUICK, "--guidance", 4, "--guidance-2", second)
    sparsevid_command("generate", "a cat", "--model", "wan", *QUICK, "--guidance", 4)
    assert Path("out.mp4").read_bytes() == Path("out-3.mp4").read_bytes() != Path("out-2.mp4").read_bytes()


def test_the_attention_backend_serves_only_the_dense_video_calls(sparsevid_command, monkeypatch):
    name, masks = AttentionBackendName._NATIVE_MATH, []
    kernel = _AttentionBackendRegistry._backends[name]
    monkeypatch.setitem(
        _AttentionBackendRegistry._backends, name, lambda **x: masks.append(x["attn_mask"]) or kernel(**x)
    )
    line = json.loads(sparsevid_command("generate", "red", *QUICK, "--attention-backend", name.value, "--json").out)
    assert masks == [None] * sum(line["dense_reasons"].values())


@pytest.mark.slow
def test_compile_gives_the_same_video(sparsevid_command):
    torch._dynamo.reset()
    wan_pipeline().save_pretrained("wan")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for flags in ((), ("--compile",)):
        sparsevid_command("generate", "a cat", "--model", "wan", *QUICK, "--order", "tiles", *flags, "--traceback")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    eager, compiled = (iio.imread(name, plugin="FFMPEG").astype(int) for name in ("out.mp4", "out-2.mp4"))
    assert np.abs(eager - compiled).mean() < 1


@pytest.mark.parametrize("name", ["v.mp4", "v.gif"])
def test_the_saved_recipe_makes_the_same_video_from_any_folder(sparsevid_command, monkeypatch, name):
    wan_pipeline().save_pretrained("wan")
    save_lora("lora", 1)
    options = ("--lora=lora:0.7", "--sigmas=1,0.8,0.6,0.4", "--tolerance=0.3", "--cache=first-block", "--seed=5")
    sparsevid_command("generate", "null: a #1 cat", "--model", "wan", *QUICK, *options, "-o", name, "--traceback")
    recipe = yaml.safe_load(Path(f"{name}.yaml").read_text())
    assert (recipe["versions"]["torch"], recipe["stats"]["backend"]) == (torch.__version__, "cpu")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    sparsevid_command("generate", "--config", f"../{name}.yaml", "--traceback")
    assert Path("out" + name[1:]).read_bytes() == Path("..", name).read_bytes()


@pytest.mark.parametrize("output", [("-o", "out.mp4"), ()], ids=["named", "default name"])
def test_a_killed_batch_resumes(sparsevid_command, monkeypatch, output):
    renders, render = [], Renderer.render

    def counted(self, prompt, seed):
        renders.append((prompt, seed))
        if len(renders) == 3:
            raise KeyboardInterrupt
        return render(self, prompt, seed)

    monkeypatch.setattr(Renderer, "render", counted)
    Path("prompts.txt").write_text("red\nblue\n")
    command = ("generate", "--prompts", "prompts.txt", "--seeds", "3,4", *output, *QUICK, "--json")
    assert sparsevid_command(*command).code == 130
    lines = list(map(json.loads, sparsevid_command(*command).out.splitlines()))
    assert renders == [("red", 3), ("red", 4), ("blue", 3), ("blue", 3), ("blue", 4)]
    assert [(line["video"], line["kept"]) for line in lines[1:3]] == [
        ("out-001-seed4.mp4", True),
        ("out-002-seed3.mp4", False),
    ]
    other = sparsevid_command(*command, "--sparsity", 0.7)
    assert "already exists" in other.err if output else "out-001-seed3-2.mp4" in other.out


def test_a_recipe_without_its_video_is_not_overwritten(sparsevid_command):
    Path("out.mp4.yaml").write_text("prompt: precious")
    assert "Wrote out-2.mp4" in sparsevid_command("generate", "red", *QUICK).out
    assert "out.mp4.yaml already exists" in sparsevid_command("generate", "red", *QUICK, "-o", "out.mp4").err


def test_compare_warms_both_up_and_explains_a_short_video(sparsevid_command, monkeypatch):
    calls, call = [], Renderer._call

    def noted(self, *args, **overrides):
        calls.append((self.processor.settings == DENSE, "num_inference_steps" in overrides))
        return call(self, *args, **overrides)

    monkeypatch.setattr(Renderer, "_call", noted)
    printed = sparsevid_command("generate", "red", *QUICK, "--compare").out
    assert [is_warm_up for _, is_warm_up in calls] == [True, False, True, False]
    assert (calls[1][0], calls[3][0]) == (True, False)
    assert "x in all self-attention, which is" in printed
    assert "bench model --config wan" in printed


def test_a_portrait_keeps_its_shape(sparsevid_command):
    wan_pipeline(expand_timesteps=True).save_pretrained("wan")
    iio.imwrite("first.png", np.full((832, 480, 3), 200, np.uint8))
    size = {"model": "wan", "image": "first.png", "frames": "5"}
    arguments = Renderer(split_values(parse_values(size))[1], torch.device("cpu")).arguments
    assert (arguments["height"], arguments["width"]) == (832, 480)
    flags = ("--model", "wan", "--image", "first.png", "--frames", 1, "--steps", 1, "--sparsity", 0)
    assert "of 480x832" in sparsevid_command("generate", "a cat", "--config", "wan", *flags).out


def test_a_16_bit_image_keeps_its_tones(tmp_path):
    iio.imwrite(tmp_path / "grey.png", np.array([[0, 100 * 257, 65535]], np.uint16))
    assert np.asarray(read_image(str(tmp_path / "grey.png")))[0, :, 1].tolist() == [0, 100, 255]


@pytest.mark.parametrize("name", ["v.mp4", "v.gif"])
def test_a_full_disk_keeps_the_old_file(tmp_path, name, monkeypatch):
    clip = Clip(np.random.default_rng(0).integers(0, 255, (9, 64, 64, 3), np.uint8), 8)
    clip.save(tmp_path / name)
    good, limits = (tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # So that ffmpeg is not killed by a signal, and sees a failed write as on a full disk.
    monkeypatch.setattr(subprocess, "run", functools.partial(subprocess.run, restore_signals=False))
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) - 40, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            clip.save(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / name).read_bytes() == good


def test_a_lora_comes_on_top_of_a_presets_own():
    values = configured_values(argparse.Namespace(config="wan2.2-lightning", lora=["style:0.5"]))
    assert [(lora.scale, lora.expert) for lora in values["lora"]] == [(1, "high"), (1, "low"), (0.5, None)]
