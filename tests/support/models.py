"""Small instances of the real diffusers transformers."""

import torch

from tests.support.exact import randn
from tests.support.recent_models import RECENT_TOYS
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

HUNYUAN = {**HEADS, "out_channels": 4, "num_refiner_layers": 1, "text_embed_dim": WIDTH, "rope_axes_dim": (4, 6, 6)}
HUNYUAN_1 = {**HUNYUAN, "num_layers": 1, "num_single_layers": 1, "pooled_projection_dim": WIDTH}


def hunyuan_inputs(channels):
    conditions = {"pooled_projections": randn(2, WIDTH), "guidance": torch.full((2,), 6000.0)}
    return {**common(latents(channels)), "encoder_attention_mask": text_mask(), **conditions}


def hunyuan(kind=None):
    channels = 9 if kind == "latent_concat" else 4
    model = build("HunyuanVideo", **HUNYUAN_1, in_channels=channels, image_condition_type=kind)
    return Toy(model, hunyuan_inputs(channels), tokens_after=REAL_TEXT, given=(1, 0) if kind else (0, 0))


def framepack():
    extras = {"has_image_proj": True, "image_proj_dim": WIDTH, "has_clean_x_embedder": True}
    inputs = {**hunyuan_inputs(4), "image_embeds": randn(2, 5, WIDTH), "indices_latents": torch.arange(4)}
    for name, frames in (("latents_clean", 2), ("latents_history_2x", 2), ("latents_history_4x", 16)):
        inputs |= {name: latents(frames=frames, seed=frames), f"indices_{name}": torch.arange(frames)}
    return Toy(build("HunyuanVideoFramepack", **HUNYUAN_1, in_channels=4, **extras), inputs, (96 + 12 + 16,), (12, 8))


def hunyuan15(image=False):
    model = build("HunyuanVideo15", **HUNYUAN, in_channels=9, text_embed_2_dim=WIDTH, image_embed_dim=WIDTH)
    inputs = common(torch.cat([latents(8, patch=1), marks(0, patch=1) * image], 1)) | {
        "encoder_attention_mask": text_mask(),
        "encoder_hidden_states_2": randn(2, 4, WIDTH),
        "encoder_attention_mask_2": text_mask((2, 0), 4),
        "image_embeds": randn(2, 5, WIDTH) * image,
    }
    return Toy(model, inputs, tokens_after=(9 + 5 * image, 3 + 5 * image), given=(int(image), 0))


def wan(name="Wan", **config):
    return Toy(build(name, **WAN, **config), common(latents()))


def wan_with_images(*frames, name="Wan", **config):
    hidden = torch.cat([latents(), marks(*frames, channels=4), latents(seed=2)], 1)
    return Toy(build(name, **{**WAN, "in_channels": 12}, **config), common(hidden), given=(1, len(frames) - 1))


def wan_with_clip(*frames, **config):
    """The image-to-video checkpoints of Wan 2.1 also take CLIP's features of each image."""
    toy = wan_with_images(*frames, image_dim=WIDTH, added_kv_proj_dim=32, **config)
    toy.inputs["encoder_hidden_states"] = randn(2, 512, WIDTH, seed=1)
    toy.inputs["encoder_hidden_states_image"] = randn(2 * len(frames), 257, WIDTH)
    return toy


def wan_ti2v():
    toy = wan()
    toy.inputs["timestep"], toy.given = (torch.arange(VIDEO_TOKENS) >= 48).expand(2, -1) * 500.0, (1, 0)
    return toy


def wan_vace():
    toy = wan("WanVACE", vace_layers=[0], vace_in_channels=12)
    toy.inputs["control_hidden_states"], toy.given = torch.cat([latents(8), marks(1, 2, channels=4)], 1), (1, 1)
    toy.layers = (0, 0, 1)  # the side branch has a first layer of its own
    return toy


def wan_animate():
    motion = {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_encoder_size": 8, "motion_style_dim": 8}
    face = {"motion_dim": 4, "motion_encoder_dim": 8, "face_encoder_hidden_dim": 16, "face_encoder_num_heads": 2}
    toy = wan_with_images(
        0, name="WanAnimate", latent_channels=4, image_dim=None, inject_face_latents_blocks=2, **motion, **face
    )
    toy.inputs |= {"pose_hidden_states": latents(frames=3), "face_pixel_values": randn(2, 3, 9, 8, 8)}
    return toy


def cogvideox(patch_size_t=None, image=False):
    size = {"sample_height": 12, "sample_width": 16, "sample_frames": 13, "max_text_seq_length": TEXT_TOKENS}
    channels = {"in_channels": 8 if image else 4, "out_channels": 4, "text_embed_dim": WIDTH, "time_embed_dim": 8}
    model = build(
        "CogVideoX", **HEADS, **size, **channels, patch_size_t=patch_size_t, use_rotary_positional_embeddings=True
    )
    inputs = common(latents(channels["in_channels"], frames=4 * (patch_size_t or 1)).transpose(1, 2))
    angles = randn(VIDEO_TOKENS, 8).repeat_interleave(2, 1)
    return Toy(
        model, {**inputs, "image_rotary_emb": (angles.cos(), angles.sin())}, (TEXT_TOKENS,), given=(int(image), 0)
    )


def cogvideox_2b():
    """Its positions are added to the input, and not rotated in attention."""
    toy = cogvideox()
    toy.model = build("CogVideoX", **{**toy.model.config, "use_rotary_positional_embeddings": False})
    del toy.inputs["image_rotary_emb"]
    return toy


LTX = {**HEADS, "in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": WIDTH}


def ltx_inputs():
    size = dict(zip(("num_frames", "height", "width"), GRID, strict=True))
    return {**common(randn(2, VIDEO_TOKENS, 4)), "encoder_attention_mask": text_mask(), **size}


def ltx_with_key_frame():
    coordinates = torch.cartesian_prod(
        torch.tensor([17, 0, 1, 9, 17]) / 25, torch.arange(6.0) * 32, torch.arange(8.0) * 32
    )
    inputs = common(randn(2, 240, 4)) | {
        "encoder_attention_mask": text_mask(),
        "video_coords": coordinates.T.expand(2, -1, -1),
        "timestep": (torch.arange(240) >= 96).expand(2, -1) * 500.0,
    }
    return Toy(build("LTXVideo", **LTX), inputs, before=(48,), given=(1, 0))


def ltx2():
    audio = {
        "in_channels": 4,
        "out_channels": 4,
        "num_attention_heads": 2,
        "attention_head_dim": 8,
        "cross_attention_dim": 16,
    }
    model = build("LTX2Video", **LTX, rope_type="split", **{f"audio_{name}": value for name, value in audio.items()})
    sound = {
        "audio_hidden_states": randn(2, 9, 4),
        "audio_encoder_hidden_states": randn(2, 5, WIDTH),
        "audio_num_frames": 9,
    }
    return Toy(model, ltx_inputs() | sound)


def mochi():
    model = build("Mochi", **HEADS, in_channels=4, pooled_projection_dim=WIDTH, text_embed_dim=WIDTH, time_embed_dim=8)
    model.pos_frequencies.copy_(randn(*model.pos_frequencies.shape))
    inputs = {**common(latents()), "encoder_attention_mask": text_mask().bool()}
    return Toy(model, inputs, tokens_after=REAL_TEXT, layers=(0, 0, 1, 1))  # it attends to each sample


def cosmos(first_generation):
    size = {"in_channels": 5, "out_channels": 4, "text_embed_dim": WIDTH, "adaln_lora_dim": 4, "max_size": (8, 16, 16)}
    positions = "learnable" if first_generation else None
    masks = {"condition_mask": marks(0, 1), "padding_mask": torch.zeros(1, 1, 96, 128)}
    model = build("Cosmos", **HEADS, **size, extra_pos_embed_type=positions)
    return Toy(model, common(latents(), 0.5) | masks, given=(2, 0))


def easyanimate():
    size = {"in_channels": 9, "out_channels": 4, "patch_size": 2, "text_embed_dim": WIDTH, "time_embed_dim": 8}
    inputs = {**common(latents()), "inpaint_latents": torch.cat([marks(0, 3), latents(seed=2)], 1)}
    return Toy(build("EasyAnimate", **HEADS, **size, mmdit_layers=1), inputs, (TEXT_TOKENS,), given=(1, 1))


def allegro():
    return Toy(build("Allegro", **HEADS, cross_attention_dim=32, caption_channels=WIDTH), common(latents()))


def kandinsky5():
    size = {"in_text_dim": WIDTH, "in_text_dim2": WIDTH, "time_dim": 16, "model_dim": 32, "ff_dim": 32}
    model = build("Kandinsky5", **size, num_text_blocks=1, num_visual_blocks=2, axes_dims=(4, 6, 6), visual_cond=True)
    inputs = common(torch.cat([latents(8), marks(0)], 1).permute(0, 2, 3, 4, 1)) | {
        "pooled_projections": randn(2, WIDTH),
        "visual_rope_pos": [torch.arange(size) for size in GRID],
        "text_rope_pos": torch.arange(TEXT_TOKENS),
    }
    return Toy(model, inputs, given=(1, 0))


TOYS = {
    "hunyuan": hunyuan,
    "hunyuan-latent-concat": lambda: hunyuan("latent_concat"),
    "hunyuan-token-replace": lambda: hunyuan("token_replace"),
    "framepack": framepack,
    "hunyuan15": hunyuan15,
    "hunyuan15-image": lambda: hunyuan15(image=True),
    "wan": wan,
    "wan-image": lambda: wan_with_clip(0),
    "wan2.2-image": lambda: wan_with_images(0),
    "wan-first-last": lambda: wan_with_clip(0, 3, pos_embed_seq_len=514),
    "wan-ti2v": wan_ti2v,
    "wan-vace": wan_vace,
    "wan-animate": wan_animate,
    "skyreels": lambda: wan("SkyReelsV2"),
    "cogvideox": cogvideox,
    "cogvideox-2b": cogvideox_2b,
    "cogvideox15-image": lambda: cogvideox(patch_size_t=2, image=True),
    "ltx": lambda: Toy(build("LTXVideo", **LTX), ltx_inputs()),
    "ltx-key-frame": ltx_with_key_frame,
    "ltx2": ltx2,
    "mochi": mochi,
    "cosmos1": lambda: cosmos(first_generation=True),
    "cosmos2": lambda: cosmos(first_generation=False),
    "easyanimate": easyanimate,
    "allegro": allegro,
    "kandinsky5": kandinsky5,
    "chronoedit": lambda: wan_with_clip(0, name="ChronoEdit"),
    **RECENT_TOYS,
}
