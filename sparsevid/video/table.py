"""The table of models, and how to add to it."""

from dataclasses import replace

from torch import Tensor

from ..masks.layout import Segment, Video
from ..routing.samples import fully_marked
from .families import cosmos, hunyuan, ltx, minimax, motif, wan
from .families.common import (
    channels_first_grid,
    channels_last_grid,
    first_frame_if_concatenated,
    frames_first_grid,
    leading_text,
    marked_by_last_channel,
    real_text,
)
from .model import Config, Inputs, VideoModel, flow_noise
from .refused import REFUSED


def _easyanimate_given(config: Config, inputs: Inputs) -> Tensor | None:
    return fully_marked(inputs["inpaint_latents"][:, :1]) if "inpaint_latents" in inputs else None


def _kandinsky_given(config: Config, inputs: Inputs) -> Tensor | None:
    return fully_marked(inputs["hidden_states"][:, None, ..., -1]) if config.visual_cond else None


def _after_history(config: Config, inputs: Inputs) -> list[Segment]:
    return [..., Video(*channels_first_grid(config, inputs))]


def _after_memory(config: Config, inputs: Inputs) -> list[Segment]:
    return [..., Video(*channels_last_grid(config, inputs))]


_JOINT = r"(single_)?transformer_blocks\.\d+\.attn"
_ATTN1 = r"transformer_blocks\.\d+\.attn1"
_WAN_ATTN1 = r"(vace_)?blocks\.\d+\.attn1"
_KANDINSKY = r"visual_transformer_blocks\.\d+\.(video_dec_block\.)?self_attention"

_HUNYUAN = VideoModel(_JOINT, channels_first_grid, text_lengths=real_text, given_frames=first_frame_if_concatenated)
_WAN = VideoModel(_WAN_ATTN1, channels_first_grid, given_frames=wan.given_frames)
_PLAIN = VideoModel(_ATTN1, channels_first_grid)
_COGVIDEOX = VideoModel(
    _ATTN1, frames_first_grid, dense_above=0.8, video_start=leading_text, given_frames=first_frame_if_concatenated
)
_LTX = VideoModel(_ATTN1, ltx.grid, video_start=ltx.key_frame_tokens)
_KANDINSKY_6 = VideoModel(_KANDINSKY, channels_last_grid, dense_above=0.97, given_frames=_kandinsky_given)

MODELS: dict[str, VideoModel] = {
    "HunyuanVideoTransformer3DModel": replace(_HUNYUAN, dense_above=hunyuan.dense_above, shards_video_only=True),
    "HunyuanVideoFramepackTransformer3DModel": replace(
        _HUNYUAN, video_start=hunyuan.framepack_history, text_lengths=hunyuan.framepack_text, given_frames=None
    ),
    "HunyuanVideo15Transformer3DModel": replace(
        _HUNYUAN,
        dense_above=0.96,
        text_lengths=hunyuan.text_of_1_5,
        given_frames=marked_by_last_channel,
        squares_padding_mask=True,
    ),
    "WanTransformer3DModel": replace(_WAN, dense_above=wan.dense_above),
    "WanVACETransformer3DModel": replace(_WAN, given_frames=wan.vace_given_frames, side_branch="vace_blocks"),
    "WanAnimateTransformer3DModel": _WAN,
    "WanAnimate2Transformer3DModel": VideoModel(
        r"blocks\.\d+\.self_attn",
        layout=wan.animate2_layout,
        given_frames=wan.animate2_given_frames,
        around_call=wan.around_animate2_call,
        knows_block_mask=True,
    ),
    "ChronoEditTransformer3DModel": _WAN,
    "AnyFlowTransformer3DModel": VideoModel(_WAN_ATTN1, frames_first_grid),
    "HeliosTransformer3DModel": VideoModel(_WAN_ATTN1, layout=_after_history, dense_above=0.96),
    "SkyReelsV2Transformer3DModel": replace(_WAN, dense_above=0.96),
    "MiniMaxH3Transformer3DModel": VideoModel(_JOINT, layout=minimax.layout, noise=minimax.noise, dense_above=0.98),
    "CogVideoXTransformer3DModel": _COGVIDEOX,
    "ConsisIDTransformer3DModel": _COGVIDEOX,
    "LTXVideoTransformer3DModel": replace(_LTX, dense_above=0.99),
    "LTX2VideoTransformer3DModel": replace(_LTX, dense_above=0.98),
    "MochiTransformer3DModel": replace(_PLAIN, noise=lambda *given: 1 - flow_noise(*given), dense_above=0.99),
    "MotifVideoTransformer3DModel": VideoModel(
        _JOINT,
        channels_first_grid,
        dense_above=0.98,
        text_lengths=motif.text_lengths,
        given_frames=marked_by_last_channel,
        around_call=motif.around_call,
    ),
    "PAN2Transformer3DModel": VideoModel(
        _JOINT, channels_first_grid, dense_above=0.97, given_frames=marked_by_last_channel, shards_text=True
    ),
    "CosmosTransformer3DModel": replace(
        _PLAIN, noise=cosmos.noise, dense_above=0.975, given_frames=cosmos.given_frames
    ),
    "Cosmos3OmniTransformer": VideoModel(
        r"layers\.\d+\.self_attn",
        layout=cosmos.omni_layout,
        noise=cosmos.omni_noise,
        dense_above=0.975,
        given_frames=cosmos.omni_given_frames,
        latents="vision_tokens",
    ),
    "EasyAnimateTransformer3DModel": replace(
        _PLAIN, dense_above=0.895, video_start=leading_text, given_frames=_easyanimate_given
    ),
    "AllegroTransformer3DModel": replace(_PLAIN, dense_above=0.8),
    "Kandinsky5Transformer3DModel": replace(_KANDINSKY_6, own_sparsity_argument="sparse_params"),
    "Kandinsky6Transformer3DModel": _KANDINSKY_6,
    "KandinskyS2VTransformer3DModel": VideoModel(_KANDINSKY, layout=_after_memory, dense_above=0.97),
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
        if ancestor.__name__ in REFUSED:
            raise ValueError(f"sparsevid cannot speed up {transformer_class.__name__}: {REFUSED[ancestor.__name__]}")
    raise ValueError(
        f"sparsevid does not support {transformer_class.__name__}. Add it with sparsevid.register_model, "
        f"or use one of {', '.join(MODELS)}"
    )
