"""The table of models, and how to add to it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..masks.frame import Grid
from ..ops.sabi import block_count
from .model import Config, Inputs, VideoModel, flow_noise

FIRST_FRAME = torch.tensor([[True]], device="cpu")


def _patched(config: Config, frames: int, height: int, width: int) -> Grid:
    patch = config.patch_size
    if isinstance(patch, int):
        patch = (config.get("patch_size_t") or 1, patch, patch)
    return frames // patch[0], height // patch[1], width // patch[2]


def _channels_first_grid(config: Config, inputs: Inputs) -> Grid:
    return _patched(config, *inputs["hidden_states"].shape[2:])


def _cogvideox_grid(config: Config, inputs: Inputs) -> Grid:
    _, frames, _, height, width = inputs["hidden_states"].shape
    return _patched(config, frames, height, width)


def _kandinsky_grid(config: Config, inputs: Inputs) -> Grid:
    return _patched(config, *inputs["hidden_states"].shape[1:4])


def _ltx_layout(inputs: Inputs) -> tuple[int, Grid]:
    """The pipelines that add key frames give coordinates, and either no size or one of 1×1×1."""
    size = inputs.get("num_frames", 1), inputs.get("height", 1), inputs.get("width", 1)
    if size != (1, 1, 1) or "video_coords" not in inputs:
        return 0, size
    time, row, column = inputs["video_coords"][0].cpu().reshape(3, inputs["hidden_states"].shape[1], -1)[..., 0]
    start = int(time.abs().argmin())
    height, width = len(row[start:].unique()), len(column[start:].unique())
    return start, ((len(time) - start) // (height * width), height, width)


def _framepack_history(config: Config, inputs: Inputs) -> int:
    patches = {"latents_clean": (1, 2, 2), "latents_history_2x": (2, 4, 4), "latents_history_4x": (4, 8, 8)}
    return sum(
        math.prod(map(block_count, inputs[name].shape[2:], patch)) for name, patch in patches.items() if name in inputs
    )


def _leading_text(config: Config, inputs: Inputs) -> int:
    return sum(
        inputs[name].shape[1] for name in ("encoder_hidden_states", "encoder_hidden_states_t5") if name in inputs
    )


def _real_text(config: Config, inputs: Inputs) -> Tensor:
    return inputs["encoder_attention_mask"].sum(1, dtype=torch.int)


def _framepack_text(config: Config, inputs: Inputs) -> Tensor:
    return _real_text(config, inputs) + inputs["image_embeds"].shape[1]


def _hunyuan15_text(config: Config, inputs: Inputs) -> Tensor:
    """An all-zero image stands for none, and is masked."""
    image = inputs["image_embeds"]
    prompts = sum(inputs[name].bool().sum(1) for name in ("encoder_attention_mask", "encoder_attention_mask_2"))
    return prompts + image.any() * image.shape[1]


def _fully_marked(mask: Tensor) -> Tensor:
    """[batch, frames] from a mask [batch, channels, frames, height, width]."""
    return (mask > 0).any(1).flatten(2).all(2)


def _first_frame_if_concatenated(config: Config, inputs: Inputs) -> Tensor | None:
    concatenated = config.in_channels > (config.out_channels or config.in_channels)
    return FIRST_FRAME if concatenated or config.get("image_condition_type") else None


def _wan_given(config: Config, inputs: Inputs) -> Tensor | None:
    """Image-to-video stacks the latents, four mask channels and the image's latents."""
    latents, hidden = config.out_channels or config.in_channels, inputs["hidden_states"]
    return _fully_marked(hidden[:, latents : latents + 4]) if hidden.shape[1] == 2 * latents + 4 else None


def _vace_given(config: Config, inputs: Inputs) -> Tensor:
    """The control's last channels mark what is to be generated."""
    mask = inputs["control_hidden_states"][:, 2 * config.in_channels :]
    return _fully_marked((mask == 0).all(1, keepdim=True))


def _hunyuan15_given(config: Config, inputs: Inputs) -> Tensor | None:
    return _fully_marked(inputs["hidden_states"][:, -1:]) if config.in_channels > config.out_channels else None


def _cosmos_given(config: Config, inputs: Inputs) -> Tensor | None:
    return _fully_marked(inputs["condition_mask"]) if "condition_mask" in inputs else None


def _easyanimate_given(config: Config, inputs: Inputs) -> Tensor | None:
    return _fully_marked(inputs["inpaint_latents"][:, :1]) if "inpaint_latents" in inputs else None


def _kandinsky_given(config: Config, inputs: Inputs) -> Tensor | None:
    return _fully_marked(inputs["hidden_states"][:, None, ..., -1]) if config.visual_cond else None


def _mochi_noise(config: Config, inputs: Inputs) -> Tensor:
    return 1 - flow_noise(config, inputs)


def _cosmos_noise(config: Config, inputs: Inputs) -> Tensor:
    """sigma / (1 + sigma). Cosmos 1, the only one with learned positions, passes ln(sigma) / 4."""
    timestep = inputs["timestep"].float()
    return (4 * timestep).sigmoid() if config.extra_pos_embed_type else timestep


def _hunyuan_dense_above(config: Config) -> float:
    """Image-to-video runs at flow shift 17, text-to-video at 7."""
    return 0.98 if config.image_condition_type else 0.95


def _wan_dense_above(config: Config) -> float:
    """First-and-last-frame, the only one with image positions, runs at flow shift 16; the others at 3 to 5."""
    return 0.98 if config.pos_embed_seq_len else 0.95


_HUNYUAN = VideoModel(
    attention=r"(single_)?transformer_blocks\.\d+\.attn",
    grid=_channels_first_grid,
    text_lengths=_real_text,
    given_frames=_first_frame_if_concatenated,
)
_WAN = VideoModel(attention=r"(vace_)?blocks\.\d+\.attn1", grid=_channels_first_grid, given_frames=_wan_given)
_ATTN1 = VideoModel(attention=r"transformer_blocks\.\d+\.attn1", grid=_channels_first_grid)
_LTX = replace(
    _ATTN1, grid=lambda _, inputs: _ltx_layout(inputs)[1], video_start=lambda _, inputs: _ltx_layout(inputs)[0]
)

MODELS: dict[str, VideoModel] = {
    "HunyuanVideoTransformer3DModel": replace(_HUNYUAN, dense_above=_hunyuan_dense_above, shards_video_only=True),
    "HunyuanVideoFramepackTransformer3DModel": replace(
        _HUNYUAN, video_start=_framepack_history, text_lengths=_framepack_text, given_frames=None
    ),
    "HunyuanVideo15Transformer3DModel": replace(
        _HUNYUAN,
        dense_above=0.96,
        text_lengths=_hunyuan15_text,
        given_frames=_hunyuan15_given,
        squares_padding_mask=True,
    ),
    "WanTransformer3DModel": replace(_WAN, dense_above=_wan_dense_above),
    "WanVACETransformer3DModel": replace(_WAN, given_frames=_vace_given, side_branch="vace_blocks"),
    "WanAnimateTransformer3DModel": _WAN,
    "SkyReelsV2Transformer3DModel": replace(_WAN, dense_above=0.96),
    "CogVideoXTransformer3DModel": replace(
        _ATTN1,
        grid=_cogvideox_grid,
        dense_above=0.8,
        video_start=_leading_text,
        given_frames=_first_frame_if_concatenated,
    ),
    "LTXVideoTransformer3DModel": replace(_LTX, dense_above=0.99),
    "LTX2VideoTransformer3DModel": replace(_LTX, dense_above=0.98),
    "MochiTransformer3DModel": replace(_ATTN1, noise=_mochi_noise, dense_above=0.99),
    "CosmosTransformer3DModel": replace(_ATTN1, noise=_cosmos_noise, dense_above=0.975, given_frames=_cosmos_given),
    "EasyAnimateTransformer3DModel": replace(
        _ATTN1, dense_above=0.895, video_start=_leading_text, given_frames=_easyanimate_given
    ),
    "AllegroTransformer3DModel": replace(_ATTN1, dense_above=0.8),
    "Kandinsky5Transformer3DModel": VideoModel(
        attention=r"visual_transformer_blocks\.\d+\.self_attention",
        grid=_kandinsky_grid,
        dense_above=0.97,
        given_frames=_kandinsky_given,
        own_sparsity_argument="sparse_params",
    ),
}


def register_model(transformer_class: type | str, model: VideoModel) -> None:
    """Make `BlitzProcessor` and `enable` accept a transformer class, and its subclasses.

    Args:
        transformer_class: The class, or its name.
        model: Where its attention modules and its tokens are.
    """
    if not isinstance(model, VideoModel):
        raise TypeError(f"model must be a sparsevid.VideoModel, not {type(model).__name__}")
    MODELS[transformer_class if isinstance(transformer_class, str) else transformer_class.__name__] = model


def model_of(transformer_class: type) -> VideoModel:
    for ancestor in transformer_class.__mro__:
        if ancestor.__name__ in MODELS:
            return MODELS[ancestor.__name__]
    raise ValueError(
        f"sparsevid does not support {transformer_class.__name__}. Add it with sparsevid.register_model, "
        f"or use one of {', '.join(MODELS)}"
    )
