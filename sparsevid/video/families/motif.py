"""Motif's first layers see the video and the text. Its decoder sees the video twice: as noise, and as encoded."""

import torch
from torch import Tensor

from ...masks.layout import Layout
from ...routing.call import Call
from ...routing.padding import padding_mask, real_lengths, told_lengths
from ..model import Attend, Config, Inputs
from .common import real_text


def text_lengths(config: Config, inputs: Inputs) -> Tensor | None:
    image = inputs["image_embeds"].shape[1] if "image_embeds" in inputs else 0
    return real_text(config, inputs) + image if "encoder_attention_mask" in inputs else None


def around_call(config: Config, call: Call, attend: Attend) -> Tensor:
    if call.layer >= config.num_layers + config.num_single_layers - config.num_decoder_layers:
        samples = [sample._replace(layout=Layout(*sample.layout.videos * 2), length=None) for sample in call.samples]
        return attend(call._replace(samples=samples))
    if call.mask is None or real_lengths(call.mask, call.samples, call.k.shape[2]) is not None:
        return attend(call)
    return _with_padding_last(call, call.mask, attend)


def _with_padding_last(call: Call, mask: Tensor, attend: Attend) -> Tensor:
    """Gemma's tokenizers pad on the left. Attention does not depend on the order, so the padding is moved."""
    lengths, tokens = told_lengths(call.samples), call.k.shape[2]
    if mask.dtype != torch.bool or mask.shape != (len(lengths), 1, 1, tokens):
        return attend(call)
    video = call.samples[0].layout.video_tokens
    if not mask[..., :video].all() or mask.sum((1, 2, 3)).tolist() != lengths:
        return attend(call)
    order = (~mask).float().argsort(stable=True).mT.expand_as(call.q)
    q, k, v = (x.gather(2, order) for x in (call.q, call.k, call.v))
    out = attend(call._replace(q=q, k=k, v=v, mask=padding_mask(lengths, tokens, mask.device)))
    return torch.empty_like(out).scatter_(2, order, out)
