"""The text encoders whose padding can be skipped without changing the video."""

from typing import Any

from torch import nn

from ..text.unpad import can_unpad, unpad
from .pipelines import uncompiled

# Each of these masks its encoder, and then zeroes or masks the padded outputs. The others let padding
# reach the video: CogVideoX, LTX, Cosmos 2.5 and Kandinsky pass no mask, and EasyAnimate attends to it.
_FIRST_ENCODER = (
    "AllegroPipeline",
    "Cosmos2VideoToWorldPipeline",
    "CosmosTextToWorldPipeline",
    "CosmosVideoToWorldPipeline",
    "HunyuanVideoFramepackPipeline",
    "HunyuanVideoPipeline",
    "LTX2ImageToVideoPipeline",
    "LTX2Pipeline",
    "MochiPipeline",
    "SkyReelsV2DiffusionForcingPipeline",
    "SkyReelsV2ImageToVideoPipeline",
    "SkyReelsV2Pipeline",
    "WanAnimatePipeline",
    "WanImageToVideoPipeline",
    "WanPipeline",
    "WanVACEPipeline",
    "WanVideoToVideoPipeline",
)
SAFE_ENCODERS = {
    **dict.fromkeys(_FIRST_ENCODER, ("text_encoder",)),
    **dict.fromkeys(
        ("HunyuanVideo15Pipeline", "HunyuanVideo15ImageToVideoPipeline"), ("text_encoder", "text_encoder_2")
    ),
}
# For several videos a prompt, these repeat the embeddings as AABB and the masks as ABAB. So a video reads one
# prompt's padding wherever the other prompt has text.
_MIX_UP_MASKS = (
    "HunyuanVideo15ImageToVideoPipeline",
    "HunyuanVideo15Pipeline",
    "LTX2ImageToVideoPipeline",
    "LTX2Pipeline",
    "MochiPipeline",
)


def unpad_encoders(pipe: Any) -> None:
    for encoder in safe_encoders(pipe):
        unpad(encoder, uneven_batches=type(pipe).__name__ not in _MIX_UP_MASKS)


def safe_encoders(pipe: Any) -> list[nn.Module]:
    """By exact class, since a subclass may treat its padding otherwise."""
    encoders = (getattr(pipe, name) for name in SAFE_ENCODERS.get(type(pipe).__name__, ()))
    return [uncompiled(encoder) for encoder in encoders if can_unpad(encoder)]
