"""`enable` unpads a pipeline's text encoders only where the latents stay the same."""

import diffusers
import pytest
import torch
from PIL import Image

import sparsevid
from sparsevid.video.encoders import SAFE_ENCODERS
from tests.support.exact import relative_error
from tests.support.families import FAMILIES, AllowEverything, family_pipeline
from tests.support.pipelines import denoise

KEEP_THEIR_PADDING = ("cogvideox", "ltx", "easyanimate", "kandinsky5")
PROMPT = 'a "cat" runs on the beach'


def tokens_encoded(pipe, work):
    counts = []
    embedding = pipe.text_encoder.get_input_embeddings()
    layer = next(
        m for name, m in pipe.text_encoder.named_modules() if name.endswith((".q", "q_proj")) and "vis" not in name
    )
    with layer.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel() // embedding.embedding_dim)):
        return work(), sum(counts)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "easyanimate-image"])
def test_latents_stay_the_same(name):
    pipe = family_pipeline(name)
    extras = {"image": Image.new("RGB", (64, 64), "red"), "latent_window_size": 2} if name == "framepack" else {}
    extras["negative_prompt"] = "a dog"

    def run():
        return denoise(pipe, PROMPT, num_frames=5, height=64, width=64, num_inference_steps=2, **extras)

    stock, padded_tokens = tokens_encoded(pipe, run)
    sparsevid.enable(pipe, sparsity=0)
    latents, tokens = tokens_encoded(pipe, run)
    assert relative_error(torch.cat(list(latents)), torch.cat(list(stock))) < 1e-5
    assert tokens == padded_tokens if name in KEEP_THEIR_PADDING else tokens < padded_tokens / 2
    sparsevid.disable(pipe)
    torch.testing.assert_close(run(), stock, atol=0, rtol=0)


@pytest.mark.parametrize("name", [name for name in SAFE_ENCODERS if name.startswith(("Wan", "SkyReels", "Cosmos"))])
def test_pipelines_that_zero_their_padding_get_the_same_embeddings(name):
    donor = {**family_pipeline("wan").components, "safety_checker": AllowEverything(), "vae": None}
    pipeline_class = getattr(diffusers, name)
    parts = {**dict.fromkeys(pipeline_class._get_signature_keys(pipeline_class)[0]), **donor}
    pipe = pipeline_class(
        **{key: value for key, value in parts.items() if key in pipeline_class._get_signature_types()}
    )
    stock, padded_tokens = tokens_encoded(pipe, lambda: pipe.encode_prompt(PROMPT, "a dog"))
    sparsevid.enable(pipe)
    embeddings, tokens = tokens_encoded(pipe, lambda: pipe.encode_prompt(PROMPT, "a dog"))
    torch.testing.assert_close(embeddings, stock, atol=1e-5, rtol=1e-4)
    assert tokens < padded_tokens / 2


def test_it_can_be_declined():
    pipe = family_pipeline("wan")
    stock = denoise(pipe)
    sparsevid.enable(pipe)
    sparsevid.enable(pipe, sparsity=0, unpad_text=False)
    assert torch.equal(denoise(pipe), stock)
