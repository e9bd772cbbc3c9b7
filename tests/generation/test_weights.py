"""Transformers from one file, and in fp8."""

import functools
import re
from pathlib import Path

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from sparsevid.generation.renderer import Renderer
from sparsevid.recipes.recipe import parse_values, split_values
from tests.support.exact import randn
from tests.support.flags import QUICK
from tests.support.models import TOYS
from tests.support.pipelines import wan_pipeline

# From diffusers' names to those of Wan's own files.
MAKERS_NAMES = [
    (r"attn1\.to_(\w)(ut\.0)?", r"self_attn.\1"),
    (r"attn2\.to_(\w)(ut\.0)?", r"cross_attn.\1"),
    ("attn1", "self_attn"),
    ("attn2", "cross_attn"),
    (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
    (r"\.norm2\.", ".norm3."),
    (r"condition_embedder\.(\w+)_embedder\.linear_1", r"\1_embedding.0"),
    (r"condition_embedder\.(\w+)_embedder\.linear_2", r"\1_embedding.2"),
    (r"condition_embedder\.time_proj", "time_projection.1"),
    ("^scale_shift_table", "head.modulation"),
    ("scale_shift_table", "modulation"),
    ("proj_out", "head.head"),
]


def other_weights(seed):
    """Of a transformer that differs from the saved one, and under its makers' names."""
    model = wan_pipeline().transformer
    for weight in model.parameters():
        weight += 0.2 * randn(*weight.shape, seed=seed)
    renamed = {
        functools.reduce(lambda name, rule: re.sub(*rule, name), MAKERS_NAMES, name): weight
        for name, weight in model.state_dict().items()
    }
    return model, renamed


def is_quantised(name, weight):
    return name.startswith("blocks") and weight.ndim == 2 and weight.shape[1] == 32


def save_gguf(weights, path):
    writer, kind = gguf.GGUFWriter(path, "wan"), gguf.GGMLQuantizationType.Q8_0
    for name, weight in weights.items():
        packs = is_quantised(name, weight)
        writer.add_tensor(
            name, gguf.quantize(weight.numpy(), kind) if packs else weight.numpy(), raw_dtype=kind if packs else None
        )
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def save_scaled(weights, path):
    scaled = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    for name, weight in weights.items():
        if is_quantised(name, weight):
            scaled[name.replace(".weight", ".scale_weight")] = scale = weight.abs().max() / 448
            weight = (weight / scale).to(torch.float8_e4m3fn)
        scaled[name] = weight
    save_file(scaled, path)


def loaded(**options):
    return Renderer(split_values(parse_values({"model": "wan", **options}))[1], torch.device("cpu")).pipe


def distance(model, reference):
    toy = TOYS["wan"]()
    return float((toy(model) - toy(reference)).norm() / toy(reference).norm())


@pytest.mark.filterwarnings("ignore:sparsevid. attention runs dense")
@pytest.mark.parametrize(
    ("save", "suffix", "limit"),
    [(save_file, "safetensors", 1e-6), (save_gguf, "gguf", 0.02), (save_scaled, "safetensors", 0.1)],
)
def test_each_expert_comes_from_its_own_file(sparsevid_command, save, suffix, limit):
    wan_pipeline(experts=2).save_pretrained("wan")
    for file in Path("wan").glob("transformer*/*.safetensors"):  # which need not be there
        file.unlink()
    (high, high_weights), (low, low_weights) = other_weights(1), other_weights(2)
    files = {"transformer": f"high.{suffix}", "transformer_2": f"low.{suffix}"}
    save(high_weights, files["transformer"])
    save(low_weights, files["transformer_2"])
    pipe = loaded(**files)
    assert max(distance(pipe.transformer, high), distance(pipe.transformer_2, low)) < limit < distance(high, low) / 3
    flags = ("--transformer", files["transformer"], "--transformer-2", files["transformer_2"], "--sparsity", 0.5)
    assert "back end cpu" in sparsevid_command("generate", "a cat", "--model", "wan", *QUICK, *flags, "--traceback").out


@pytest.mark.parametrize("source", ["file.gguf", "file.safetensors"])
def test_a_lora_goes_on_top_of_a_quantised_transformer(sparsevid_command, source):
    pipe, weights = wan_pipeline(), other_weights(1)[1]
    pipe.save_pretrained("wan")
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    pipe.save_lora_weights("lora", get_peft_model_state_dict(pipe.transformer))
    (save_gguf if "gguf" in source else save_file)(weights, source)
    flags = ("--model", "wan", *QUICK, "--sparsity", 0.5, "--transformer", source, *["--fp8"] * ("gguf" not in source))
    for lora in ((), ("--lora", "lora")):
        sparsevid_command("generate", "a cat", *flags, *lora, "--traceback")
    assert Path("out.mp4").read_bytes() != Path("out-2.mp4").read_bytes()


@pytest.mark.filterwarnings("ignore:sparsevid. attention runs dense")
@pytest.mark.usefixtures("sparsevid_command")
def test_fp8_holds_the_blocks_of_both_experts_in_one_byte():
    stock = wan_pipeline(experts=2)
    stock.save_pretrained("wan")
    pipe = loaded(fp8="true")
    for expert in (pipe.transformer, pipe.transformer_2):
        assert 0 < distance(expert, stock.transformer) < 0.1
        assert expert.blocks[0].attn1.to_q.weight.element_size() == 1


@pytest.mark.parametrize("fault", ["missing", "shape", "damaged", "four bits"])
def test_a_file_that_does_not_fit_is_named(sparsevid_command, fault):
    wan_pipeline().save_pretrained("wan")
    weights, key = other_weights(1)[1], "blocks.1.self_attn.q.weight"
    changes = {
        "shape": {key: torch.zeros(3, 3)},
        "four bits": {key: torch.zeros(32, 16, dtype=torch.uint8), f"{key}_scale": torch.ones(32, 2)},
    }
    save_file({name: x for name, x in weights.items() if name != key} | changes.get(fault, {}), "bad.safetensors")
    if fault == "damaged":
        Path("bad.safetensors").write_text("<html>")
    result = sparsevid_command("generate", "a cat", "--model", "wan", "--transformer", "bad.safetensors")
    assert re.match(r"sparsevid: error: \S*bad.safetensors (cannot be loaded|is not a)", result.err.splitlines()[-1])
