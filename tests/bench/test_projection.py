"""`bench model --config` and `bench presets`."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sparsevid import Settings
from sparsevid.bench.projection import OneBlockModel, architecture_of, count_presets
from sparsevid.generation.demo import DEMO_MODEL
from sparsevid.recipes.config_files import read_config
from sparsevid.recipes.presets import preset_names
from sparsevid.recipes.recipe import split_values
from tests.support.pipelines import wan_pipeline


def test_the_counts_agree_with_the_models_published_shapes():
    rows = {row["preset"]: row for row in count_presets()}
    assert rows.keys() == {name for name in preset_names() if name != "demo" and not name.endswith("-fast")}
    tokens = {"hunyuanvideo": 118800, "wan": 32760, "wan2.2": 75600, "cogvideox": 17550, "mochi": 44520, "ltx2": 6144}
    assert {name: rows[name]["tokens"] for name in tokens} == tokens
    assert rows["ltx2"]["projected at tolerance 0.02"] == "runs dense"
    # Attention is 4·n·d for each token; the projections and the FFN are 12·d² + 4·d·f, and the text 4·512·d.
    assert rows["wan"]["attention %"] == round(100 * 32760 / (32760 + 3 * 1536 + 8960 + 512))
    assert (rows["wan2.2"]["warm-up steps"], rows["wan2.2-lightning"]["warm-up steps"]) == ("16 of 40", "1 of 4")


def test_the_projection_keeps_the_warm_up_and_the_first_layer_dense():
    sample = OneBlockModel(split_values(read_config("hunyuanvideo"))[1], torch.device("meta"), torch.float32)
    stock = {"transformer_blocks": 5.0, "single_transformer_blocks": 4.0, "": 10.0}
    sparse = {"transformer_blocks": 2.0, "single_transformer_blocks": 1.0, "": 10.0}
    dense_step, sparse_step = 10 + 20 * 5 + 40 * 4, 10 + 5 + 19 * 2 + 40 * 1
    assert sample.projected(stock, sparse, Settings(0.5)) == pytest.approx(
        50 * dense_step / (14 * dense_step + 36 * sparse_step)
    )


def test_a_tolerance_is_projected_from_densities_that_are_named_as_assumed(sparsevid_command):
    generation = replace(split_values(read_config("wan"))[1], sigmas=(1.0, 0.5))
    sample = OneBlockModel(generation, torch.device("meta"), torch.float32)
    stock, sparse = {"blocks": 10.0, "": 0.0}, {"blocks": 2.0, "": 0.0}
    # At pure noise the first layer is dense and the others keep 0.56; after the warm-up all keep 0.20.
    assert sample.projected(stock, sparse, Settings()) == pytest.approx(60 / (1 + 29 * 0.56 + 30 * 0.2))
    assert "Tolerance 0.02 is assumed to keep 0.20" in sparsevid_command("bench", "presets").out


def test_a_block_is_timed_sparse(sparsevid_command, monkeypatch):
    assert "is not known" in sparsevid_command("bench", "model", "--config", "demo").err
    narrow = replace(architecture_of("wan2.1-t2v-1.3b"), config={"num_attention_heads": 1, "ffn_dim": 8})
    monkeypatch.setattr("sparsevid.bench.projection.architecture_of", lambda _: narrow)
    Path("my.yaml").write_text("model: Wan2.1-T2V-1.3B\nheight: 256\nwidth: 256\nframes: 61\nsteps: 50")
    result = sparsevid_command(
        "bench", "model", "--config", "my.yaml", "--sparsity", 0.8, "--csv", "b.csv", "--device", "cpu"
    )
    (row,) = csv.DictReader(Path("b.csv").read_text().splitlines())
    assert (row["tokens"], round(float(row["density"]), 2), row["dense steps"]) == ("4096", 0.2, "7 of 50")
    assert float(row["measured speed-up"]) == pytest.approx(float(row["stock ms"]) / float(row["ms"]))
    assert "Measured: 1 block. Projected:" in result.out
    result = sparsevid_command("bench", "model", "--config", "my.yaml", "--csv", "t.csv", "--device", "cpu")
    (row,) = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (row["tolerance"], round(float(row["assumed density"]), 2), row["dense steps"]) == ("0.02", 0.2, "0 of 50")
    assert "is assumed to keep" in result.out


@pytest.mark.filterwarnings("ignore:sparsevid. attention runs dense")
def test_a_models_folder_and_the_size_flags(sparsevid_command):
    wan_pipeline().save_pretrained("mine")
    for model, size, tokens, layers in (("mine", (256, 512, 29), 4096, 2), (DEMO_MODEL, (128, 128, 61), 4096, 5)):
        flags = "--height={} --width={} --frames={} --sparsity=0.8 --csv=b.csv --overwrite".format(*size).split()
        result = sparsevid_command("bench", "model", "--model", model, *flags)
        (row,) = csv.DictReader(Path("b.csv").read_text().splitlines())
        assert (int(row["tokens"]), round(float(row["density"]), 1)) == (tokens, 0.2), result.err
        shape = architecture_of(str(model))
        assert (sum(count for _, count in shape.stacks.values()), shape.config["num_attention_heads"]) == (layers, 2)
    assert "runs dense" in sparsevid_command("bench", "model", "--model", "mine", "--height", 32, "--width", 32).out
    assert "--height goes with" in sparsevid_command("bench", "model", "--height", 64).err
