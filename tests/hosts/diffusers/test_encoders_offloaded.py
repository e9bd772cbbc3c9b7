"""Whole pipelines whose weights are offloaded, with the text unpadded and the transformer sparse."""

import functools

import accelerate
import diffusers
import pytest
import torch
import transformers

import sparsevid
from sparsevid.models.catalogue import pipeline_facts
from tests.support.encoders import TokenCounter, needs_recent_transformers
from tests.support.exact import relative_error
from tests.support.families import family_pipeline
from tests.support.pipelines import denoise
from tests.support.toy import EVERY_BLOCK, SMALL

pytestmark = needs_recent_transformers

CPU = torch.device("cpu")


def models_of(pipe):
    return {name: model for name, model in pipe.components.items() if isinstance(model, torch.nn.Module)}


def offload_sequentially(pipe, folder):
    """As `enable_sequential_cpu_offload` does. It asks for "cpu:0", which accelerate cannot handle."""
    for model in models_of(pipe).values():
        accelerate.cpu_offload(model, CPU, offload_buffers=len(model._parameters) > 0)
    assert pipe.text_encoder.device.type == "meta"


def map_to_disk(pipe, folder):
    for name, model in models_of(pipe).items():
        accelerate.utils.offload_state_dict(folder / name, model.state_dict())
        accelerate.dispatch_model(model, {"": "disk"}, "cpu", offload_dir=folder / name, force_hooks=True)
    assert pipe.text_encoder.device.type == "meta"


OFFLOADS = {
    "sequential": offload_sequentially,
    "device map": map_to_disk,
    "model": lambda pipe, _: pipe.enable_model_cpu_offload(device="cpu"),
    "leaves": lambda pipe, _: pipe.enable_group_offload(CPU, offload_type="leaf_level"),
    "blocks": lambda pipe, _: pipe.enable_group_offload(CPU, num_blocks_per_group=1),
}


def run(pipe):
    return denoise(pipe, 'a "cat" runs', num_frames=9, height=96, width=128, num_inference_steps=2)


@functools.cache
def stock_latents(name):
    return run(family_pipeline(name))


def enable(pipe, sparsity=EVERY_BLOCK):
    sparsevid.enable(pipe, sparsity=sparsity, dense_above=1.0, **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("enable_first", [True, False])
@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("name", ["wan", "mochi", "hunyuan", "hunyuan15", "ltx2"])  # every kind of encoder
def test_equals_stock(name, offload, enable_first, tmp_path):
    pipe = family_pipeline(name)
    steps = [enable, lambda pipe: OFFLOADS[offload](pipe, tmp_path)]
    for step in steps if enable_first else reversed(steps):
        step(pipe)
    counters = [
        TokenCounter(encoder) for encoder in map(vars(pipe).get, pipeline_facts(type(pipe).__name__).masked_encoders)
    ]
    assert relative_error(run(pipe), stock_latents(name)) < 1e-4
    assert sparsevid.stats(pipe).sparse_calls > 0
    assert 0 < max(counter.take() for counter in counters) < 200  # the shortest padded length is 256
    sparsevid.disable(pipe)
    assert relative_error(run(pipe), stock_latents(name)) < 1e-6


@pytest.mark.parametrize("offload", OFFLOADS)
def test_with_blocks_skipped_it_equals_the_pipeline_in_memory(offload, tmp_path):
    in_memory, offloaded = family_pipeline("wan"), family_pipeline("wan")
    enable(in_memory, 0.6)
    enable(offloaded, 0.6)
    OFFLOADS[offload](offloaded, tmp_path)
    expected = run(in_memory)
    assert relative_error(run(offloaded), expected) < 1e-6 < relative_error(expected, stock_latents("wan"))


def test_loaded_with_device_maps(tmp_path):
    family_pipeline("wan").save_pretrained(tmp_path)
    classes = {
        "text_encoder": transformers.UMT5EncoderModel,
        "transformer": diffusers.WanTransformer3DModel,
        "vae": diffusers.AutoencoderKLWan,
    }
    parts = {
        name: model_class.from_pretrained(
            tmp_path / name, device_map={"": "disk"}, offload_folder=tmp_path / "disk" / name
        )
        for name, model_class in classes.items()
    }
    pipe = diffusers.WanPipeline.from_pretrained(tmp_path, **parts)
    assert pipe.text_encoder.device.type == "meta"
    enable(pipe)
    assert relative_error(run(pipe), stock_latents("wan")) < 1e-4
    assert sparsevid.stats(pipe).sparse_calls > 0
