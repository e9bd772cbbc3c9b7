import copy
import subprocess
import sys

import pytest
import torch

from sparsevid.text import backend
from tests.support.encoders import LENGTH, MASKS, batch, encoder


def twins(name):
    stock = encoder(name)
    model = copy.deepcopy(stock)
    model.set_attn_implementation("sparsevid")
    assert model.config._attn_implementation == "sparsevid"
    return stock, model


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("name", ["BertModel", "LlamaModel", "Gemma3TextModel", "T5EncoderModel", "CLIPTextModel"])
def test_every_position_equals_sdpa(name, kind):
    torch.testing.assert_close(*(each(**batch(kind))[0] for each in twins(name)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "kind"), [("BertModel", "holes"), ("LlamaModel", "left")])
def test_padding_alone_runs_packed(name, kind, monkeypatch):
    keys, attend = [], backend.attend_packed
    monkeypatch.setattr(backend, "attend_packed", lambda problem: keys.append(len(problem.k)) or attend(problem))
    twins(name)[1](**batch(kind))
    assert set(keys) == {int(batch(kind)["attention_mask"].sum())}


def test_a_prefix_mask():
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    mask[:, :5] = True
    inputs = {**batch("right"), "attention_mask": mask.expand(3, 1, -1, -1)}
    torch.testing.assert_close(*(each(**inputs)[0] for each in twins("LlamaModel")))


def test_decoding_with_a_cache():
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = (each.generate(**batch("left"), **options).logits for each in twins("LlamaForCausalLM"))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_for_one_backbone_of_several():
    model = encoder("Gemma3ForConditionalGeneration")
    stock = model(**batch("left")).logits
    model.set_attn_implementation({"text_config": "sparsevid"})
    assert [config._attn_implementation for config in (model.config.text_config, model.config.vision_config)] == [
        "sparsevid",
        "sdpa",
    ]
    torch.testing.assert_close(model(**batch("left")).logits, stock, atol=1e-4, rtol=1e-4)


def test_importing_sparsevid_is_enough(tmp_path):
    encoder("BertModel").save_pretrained(tmp_path)
    script = """
import sys, sparsevid, transformers
model = transformers.AutoModel.from_pretrained(sys.argv[1], attn_implementation="sparsevid")
print(model.config._attn_implementation)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["sparsevid"]
