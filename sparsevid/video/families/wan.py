"""Wan, and the models that were trained from it."""

import torch
from torch import Tensor
from torch.nn import functional

from ...masks.layout import Segment, Video
from ...ops.sabi import block_count
from ...routing.call import Call
from ...routing.samples import fully_marked
from ..model import Attend, Config, Inputs
from .common import patched

_FLEX_BLOCK = 128


def given_frames(config: Config, inputs: Inputs) -> Tensor | None:
    """Image-to-video stacks the latents, four mask channels and the image's latents."""
    latents, hidden = config.out_channels or config.in_channels, inputs["hidden_states"]
    return fully_marked(hidden[:, latents : latents + 4]) if hidden.shape[1] == 2 * latents + 4 else None


def vace_given_frames(config: Config, inputs: Inputs) -> Tensor:
    """The control's last channels mark what is to be generated."""
    mask = inputs["control_hidden_states"][:, 2 * config.in_channels :]
    return fully_marked((mask == 0).all(1, keepdim=True))


def dense_above(config: Config) -> float:
    """First-and-last-frame, the only one with image positions, runs at flow shift 16; the others at 3 to 5."""
    return 0.98 if config.pos_embed_seq_len else 0.95


def animate2_layout(config: Config, inputs: Inputs) -> list[Segment]:
    """While it denoises, it pads each frame with zeros to the area that was asked for, and attends to those too."""
    frames, height, width = patched(config, *inputs["hidden_states"][0].shape[1:])
    if "reference_grid_sizes" not in inputs:  # the pass that stores the driving video's keys
        return [Video(frames, height, width)]
    per_frame = inputs["origin_area"][0] * inputs["origin_area"][1] // 256
    size = (height, width) if height * width == per_frame else (1, per_frame)
    return [Video(inputs["origin_len"] // 4 + 2, *size)]


def animate2_given_frames(config: Config, inputs: Inputs) -> Tensor | None:
    """The driving video is given whole, and is no frame."""
    is_denoising = "reference_grid_sizes" in inputs
    return fully_marked(torch.stack(inputs["condition_latents"])[:, :4]) if is_denoising else None


def around_animate2_call(config: Config, call: Call, attend: Attend) -> Tensor:
    """Its keys are the video's and then the driving video's, each padded to whole blocks.

    Its block mask shows every frame the whole video, and all but the first a driving frame.
    """
    if call.q.shape == call.k.shape:
        return attend(call)
    video = call.samples[0].layout.videos[0] if call.samples else Video(1, 1, 1)
    driving, queries = video.tokens - video.frame_tokens, call.q.shape[2]
    packed = [block_count(tokens, _FLEX_BLOCK) * _FLEX_BLOCK for tokens in (video.tokens, driving)]
    if not call.samples or [queries, call.k.shape[2] - queries] != packed:
        raise RuntimeError("this diffusers packs Wan Animate 2's keys in a way that sparsevid does not know")
    k, v = (torch.cat([x[:, :, : video.tokens], x[:, :, queries : queries + driving]], 2) for x in (call.k, call.v))
    out = attend(call._replace(q=call.q[:, :, : video.tokens], k=k, v=v, frame_keys=driving))
    return functional.pad(out, (0, 0, 0, queries - video.tokens))
