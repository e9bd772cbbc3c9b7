"""Small instances of the transformers that diffusers added after 0.36, and of the kin of older ones."""

from types import SimpleNamespace

import diffusers
import torch

from sparsevid import Video
from tests.support.exact import randn
from tests.support.toy import (
    GRID,
    HEADS,
    REAL_TEXT,
    TEXT_TOKENS,
    VIDEO_TOKENS,
    WAN,
    WIDTH,
    Toy,
    build,
    common,
    latents,
    marks,
    text_mask,
)

AUDIO_TOKENS = 14
H3 = {**HEADS, "hidden_size": 24, "num_refiner_layers": 1, "ffn_dim": 32, "in_channels": 4, "audio_in_channels": 4}
H3 |= {"text_dim": WIDTH, "freq_dim": 8, "time_embed_hidden_dim": 16, "time_embed_dim": 8, "rope_freq_dim": 2}


class H3Toy(Toy):
    """Packed by the pipeline's own steps. Each reference is (kind, latent frames, height, width, audio tokens)."""

    def __init__(self, anchors=(), references=(), **expected):
        super().__init__(build("MiniMaxH3", **H3), {}, tokens_after=(0,), **expected)
        from diffusers.modular_pipelines.minimax_h3 import before_denoise as steps

        text, size = torch.ones(TEXT_TOKENS), (4, 12, 16, AUDIO_TOKENS // 2, (1, 2, 2), 2, 2, 0)
        if references:
            kinds = [SimpleNamespace(kind=kind, has_audio=bool(audio)) for kind, *_, audio in references]
            pictures = [torch.empty(1, 4, *shape) for kind, *shape, _ in references if kind != "audio"]
            sounds = [torch.empty(audio, 4) for *_, audio in references if audio]
            pack = steps.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
            packed = pack(text, kinds, pictures, sounds, *size)
        else:
            packed = steps.MiniMaxH3PrepareLayoutStep.build_packed_sequence(text, *size, anchors)
        names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
        self.inputs = dict(zip(names, packed, strict=False))
        self.inputs["hidden_states"] = randn(1, len(packed[2]), 16)
        self.inputs["audio_hidden_states"] = randn(1, len(packed[3]), 4, seed=2)
        self.inputs["encoder_hidden_states"] = randn(1, TEXT_TOKENS, WIDTH, seed=1)
        self._row_timesteps = lambda *levels: steps.MiniMaxH3SetTimestepsStep.build_row_timesteps(
            *packed[2:4], *packed[5:], TEXT_TOKENS, *levels
        )
        self.inputs |= self.at(0.5)

    def at(self, timestep):
        """The audio is less noisy, as at its lower shift."""
        video = float(timestep)
        timesteps, indices = self._row_timesteps(video, video**0.5, max(video, 0.999), 1.0)
        return {"timestep": timesteps, "timestep_indices": indices}


def h3_with_references():
    images = [("image", 1, 8, 8, 0)] * 3
    references = [*images, ("video", 7, 8, 12, 6), ("audio", 0, 0, 0, 4), ("video", 3, 12, 16, 0), images[0]]
    before = (TEXT_TOKENS + 48 + 6, Video(7, 4, 6), 4, Video(3, 6, 8), 16 + AUDIO_TOKENS)
    return H3Toy(references=references, before=before)


def anyflow():
    inputs = common(latents().transpose(1, 2)) | {"r_timestep": torch.full((2, 4), 300.0)}
    inputs["timestep"] = torch.tensor([0.0, 500, 500, 500]).expand(2, -1)
    toy = Toy(build("AnyFlow", **WAN), inputs, given=(1, 0))
    toy.at = lambda timestep: {"timestep": timestep.expand(2, 4)}
    return toy


def helios():
    inputs = common(latents()) | {"indices_hidden_states": torch.arange(4).expand(2, -1)}
    for term, frames in (("short", 2), ("mid", 2), ("long", 16)):
        inputs[f"latents_history_{term}"] = latents(frames=frames, seed=frames)
        inputs[f"indices_latents_history_{term}"] = torch.arange(frames).expand(2, -1)
    return Toy(build("Helios", **WAN, rope_dim=(4, 6, 6)), inputs, before=(96 + 12 + 16,))


def consisid():
    size = {"sample_height": 12, "sample_width": 16, "sample_frames": 13, "max_text_seq_length": TEXT_TOKENS}
    channels = {"in_channels": 8, "out_channels": 4, "text_embed_dim": WIDTH, "time_embed_dim": 8}
    inputs = common(latents(8).transpose(1, 2))
    return Toy(build("ConsisID", **HEADS, **size, **channels), inputs, before=(TEXT_TOKENS,), given=(1, 0))


def motif(image=False, left_padded=False):
    """Its third layer is a decoder."""
    layers = {"num_layers": 1, "num_single_layers": 2, "num_decoder_layers": 1}
    size = {"in_channels": 9, "out_channels": 4, "text_embed_dim": WIDTH, "rope_axes_dim": (4, 6, 6)}
    options = {"image_embed_dim": WIDTH, "enable_text_cross_attention_single": True}
    inputs = common(torch.cat([latents(8), marks(0) * image], 1))
    inputs["encoder_attention_mask"] = text_mask().flip(1) if left_padded else text_mask()
    if image:
        inputs["image_embeds"] = randn(2, 5, WIDTH)
    model, after = build("MotifVideo", **HEADS | layers, **size, **options), [n + 5 * image for n in REAL_TEXT]
    return Toy(model, inputs, tokens_after=tuple(after), given=(int(image), 0), layers=(0, 1, 2))


def pan2():
    size = {"in_channels": 9, "out_channels": 4, "text_embed_dim": WIDTH, "rope_axes_dim": (4, 6, 6)}
    inputs = common(torch.cat([latents(8), marks(0)], 1))
    model = build("PAN2", **HEADS, **size, num_refiner_layers=1)
    return Toy(model, inputs, tokens_after=(TEXT_TOKENS,) * 2, given=(1, 0))


KANDINSKY = {"in_text_dim": WIDTH, "in_text_dim2": WIDTH, "time_dim": 16, "model_dim": 32, "ff_dim": 32}
KANDINSKY |= {"num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": (4, 6, 6), "in_visual_dim": 4}


def kandinsky6():
    """Its pipeline puts the image last."""
    inputs = common(torch.cat([latents(8), marks(3)], 1).permute(0, 2, 3, 4, 1))
    inputs |= {"pooled_projections": randn(2, WIDTH), "audio_hidden_states": randn(2, AUDIO_TOKENS, 20)}
    return Toy(build("Kandinsky6", **KANDINSKY, out_visual_dim=4), inputs, given=(0, 1))


def kandinsky_s2v():
    def frames(count, height=12, width=16):
        return randn(1, count, height, width, 4, seed=count)

    def positions(*sizes):
        return [torch.arange(size) for size in sizes]

    options = {"out_visual_dim": 4, "in_audio_dim": WIDTH, "num_audio_blocks": 1, "audio_inject_layers": (0,)}
    inputs = {
        "hidden_states": frames(4),
        "encoder_hidden_states": randn(1, TEXT_TOKENS, WIDTH),
        "audio_hidden_states": randn(1, 8, WIDTH),
        "reference_hidden_states": frames(1),
        "memory_hidden_states": (frames(4, 16), frames(2), frames(1)),
        "timestep": torch.tensor([500.0]),
        "pooled_projections": randn(1, WIDTH),
        "visual_rope_pos": positions(*GRID),
        "reference_rope_pos": positions(1, 6, 8),
        "memory_rope_pos": (positions(1, 2, 2), positions(1, 3, 4), positions(1, 6, 8)),
        "text_rope_pos": torch.arange(TEXT_TOKENS),
        "audio_rope_pos": torch.arange(8),
    }
    return Toy(build("KandinskyS2V", **KANDINSKY, **options), inputs, before=(4 + 12 + 96,), tokens_after=(0,))


def cosmos3(control=False):
    """Its keys have half as many heads as its queries, and the text is among its keys alone."""
    size = {"head_dim": 16, "hidden_size": 32, "intermediate_size": 32, "latent_channel": 4, "patch_latent_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "rope_axes_dim": [4, 2, 2]}
    model = build("Cosmos3Omni", "Transformer", **size, **heads, vocab_size=16, sound_gen=True, sound_dim=4)
    videos, nothing = 1 + control, torch.arange(0)
    stop = TEXT_TOKENS + videos * VIDEO_TOKENS
    sound = torch.arange(stop, stop + AUDIO_TOKENS)
    inputs = {
        "input_ids": torch.arange(TEXT_TOKENS),
        "text_indexes": torch.arange(TEXT_TOKENS),
        "position_ids": torch.arange(stop + AUDIO_TOKENS).expand(3, -1),
        "und_len": TEXT_TOKENS,
        "sequence_length": stop + AUDIO_TOKENS,
        "vision_tokens": [latents(seed=seed)[:1] for seed in range(videos)],
        "vision_token_shapes": [GRID] * videos,
        "vision_sequence_indexes": torch.arange(TEXT_TOKENS, stop),
        "vision_mse_loss_indexes": torch.arange(stop - 144, stop),
        "vision_timesteps": torch.full((144,), 500.0),
        "vision_noisy_frame_indexes": [nothing] * control + [torch.arange(1, 4)],
        "sound_tokens": [randn(4, AUDIO_TOKENS)],
        "sound_token_shapes": [(AUDIO_TOKENS, 1, 1)],
        "sound_sequence_indexes": sound,
        "sound_mse_loss_indexes": sound,
        "sound_timesteps": torch.full((AUDIO_TOKENS,), 500.0),
        "sound_noisy_frame_indexes": [torch.arange(AUDIO_TOKENS)],
    }
    before = (TEXT_TOKENS, *[Video(*GRID)] * control)
    toy = Toy(model, inputs, before=before, tokens_after=(AUDIO_TOKENS,), given=(1, 0))
    toy.at = lambda timestep: {"vision_timesteps": timestep.expand(144)}
    return toy


def wan_animate2(area=(96, 128), grid=GRID):
    """With the driving video's keys stored, as for a denoising step. A larger `area` makes it pad its frames."""
    size = {"in_dim": 12, "out_dim": 4, "dim": 32, "ffn_dim": 32, "freq_dim": 16, "text_dim": WIDTH, "text_len": 16}
    model = build("WanAnimate2", **size, num_heads=2, num_layers=2, use_img_emb=False)
    cache = diffusers.models.transformers.transformer_wan_animate_2.WanAnimate2KVCache(2)
    shared = {
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": [randn(TEXT_TOKENS, WIDTH)],
        "kv_cache": cache,
    }
    driving, driving_grid = [latents(frames=3, seed=3)[0]], torch.tensor([[3, 6, 8]])
    storing = {"kv_cache_mode": "extract", "seq_len": 144, "offset_grid_sizes": driving_grid}
    model(driving, condition_latents=[latents(8, frames=3)[0]], **storing, **shared)
    inputs = shared | {
        "hidden_states": [latents()[0]],
        "condition_latents": [torch.cat([marks(0, channels=4), latents(seed=2)], 1)[0]],
        "kv_cache_mode": "cached",
        "seq_len": VIDEO_TOKENS,
        "reference_grid_sizes": driving_grid,
        "origin_len": 9,
        "origin_area": list(area),
    }
    return Toy(model, inputs, grid=grid, tokens_after=(0,), given=(1, 0))


RECENT_TOYS = {
    "h3": lambda: H3Toy(before=(TEXT_TOKENS + AUDIO_TOKENS,)),
    "h3-key-frames": lambda: H3Toy(("first", "last"), before=(TEXT_TOKENS + 96 + AUDIO_TOKENS,)),
    "h3-references": h3_with_references,
    "anyflow": anyflow,
    "helios": helios,
    "consisid": consisid,
    "motif": motif,
    "motif-image-left-padded": lambda: motif(image=True, left_padded=True),
    "pan2": pan2,
    "kandinsky6": kandinsky6,
    "kandinsky-s2v": kandinsky_s2v,
    "cosmos3": cosmos3,
    "cosmos3-control": lambda: cosmos3(control=True),
    "wan-animate2": wan_animate2,
    "wan-animate2-padded": lambda: wan_animate2((100, 128), (4, 1, 50)),
}
