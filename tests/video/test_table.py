import diffusers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sparsevid
from sparsevid import BlitzProcessor
from sparsevid.video.table import MODELS
from tests.support.models import (
    EVERY_BLOCK,
    GRID,
    SMALL,
    TOYS,
    VIDEO_TOKENS,
    WAN,
    common,
    latents,
    needs_recent_diffusers,
    wan,
)


def attach(model, processor):
    if hasattr(model, "set_attn_processor"):
        model.set_attn_processor(processor)
    else:
        sparsevid.enable(model, processor)
    return processor


@needs_recent_diffusers
def test_every_row_has_a_toy():
    assert {type(make().model).__name__ for make in TOYS.values()} == set(MODELS)


@pytest.mark.parametrize("name", TOYS)
def test_row(name):
    toy, seen = TOYS[name](), []
    stock = toy()
    attach(toy.model, BlitzProcessor(0))
    assert torch.equal(toy(), stock)

    processor = attach(toy.model, BlitzProcessor(EVERY_BLOCK, **SMALL))
    processor.router.observer = seen.append
    # Kandinsky rounds its queries and keys to bf16, which magnifies the last bit of the layer before.
    torch.testing.assert_close(toy(), stock, atol=2e-3 if name == "kandinsky5" else 2e-5, rtol=1e-4)
    assert (processor.stats.backend, processor.stats.dense_calls, processor.stats.density) == ("cpu", 0, 1)
    # In the order that they ran. VACE's side branch has a first layer of its own, and Mochi attends to each sample.
    assert [o.call.layer for o in seen] == {"wan-vace": [0, 0, 1], "mochi": [0, 0, 1, 1]}.get(name, [0, 1])
    samples = [(o.call, sample) for o in seen if o.call.layer == 1 for sample in o.call.samples]
    for (call, sample), tokens_after in zip(samples, toy.tokens_after, strict=True):
        assert (sample.grid, sample.video_start) == (GRID, toy.video_start)
        assert (sample.leading_given, sample.trailing_given) == toy.given
        real = call.q.shape[2] if call.mask is None else sample.video_stop + sample.text_length
        assert real == toy.video_start + VIDEO_TOKENS + tokens_after

    attach(toy.model, BlitzProcessor(0.8, tail=0, frame=(0, 0, 0, 0), **SMALL))
    assert (toy() - stock).abs().max() > 1e-3
    sparsevid.disable(toy.model)
    assert torch.equal(toy(), stock)


def test_causal_mask_runs_dense():
    toy = wan("SkyReelsV2", num_frame_per_block=2)
    stock, processor = toy(), sparsevid.enable(toy.model, **SMALL)
    with pytest.warns(RuntimeWarning, match="more than text padding"):
        assert torch.equal(toy(), stock)
    assert processor.stats.dense_reasons == {"attention mask": 2}


def test_kandinsky_keeps_its_own_sparsity(monkeypatch):
    toy = TOYS["kandinsky5"]()
    own_mask = torch.ones(1, 1, VIDEO_TOKENS, VIDEO_TOKENS, dtype=torch.bool).tril()
    monkeypatch.setattr("diffusers.models.transformers.transformer_kandinsky.nablaT_v2", lambda *a, **k: own_mask)
    toy.inputs["sparse_params"] = {"to_fractal": False, "sta_mask": None, "P": 0.9}
    stock, processor = toy(), sparsevid.enable(toy.model, **SMALL)
    with pytest.warns(RuntimeWarning, match="own sparsity"):
        assert torch.equal(toy(), stock)
    assert processor.stats.dense_reasons == {"the model's own sparsity": 2}


def test_hunyuan15_builds_no_square_mask():
    toy = TOYS["hunyuan15"]()

    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.dtype == torch.bool:
                self.largest = max(self.largest, out.numel())
            return out

    def largest_mask():
        with Sizes() as sizes:
            toy()
        return sizes.largest

    assert largest_mask() > VIDEO_TOKENS**2
    sparsevid.enable(toy.model, **SMALL)
    assert largest_mask() < 10 * VIDEO_TOKENS


def test_a_user_adds_a_model(monkeypatch):
    monkeypatch.setattr("sparsevid.video.table.MODELS", dict(MODELS))
    model = diffusers.ChronoEditTransformer3DModel(**WAN)
    with pytest.raises(ValueError, match=r"ChronoEditTransformer3DModel.*sparsevid\.register_model"):
        model.set_attn_processor(BlitzProcessor())

    def grid(config, inputs):
        frames, height, width = inputs["hidden_states"].shape[2:]
        return frames, height // 2, width // 2

    sparsevid.register_model(type(model), sparsevid.VideoModel(attention=r"blocks\.\d+\.attn1", grid=grid))
    processor = attach(model, BlitzProcessor(**SMALL))
    model(**common(latents()))
    assert processor.stats.sparse_calls == 2
