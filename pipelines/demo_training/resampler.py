"""A stock HunyuanVideo VAE whose weights are set by formula, so that it only resamples."""

import torch
from diffusers import AutoencoderKLHunyuanVideo
from torch import Tensor, nn

# The channels carry (+RGB, -RGB, zeros, +BALLAST, -BALLAST). Their mean is 0 and the ballast fixes their
# variance, which makes the last group norm linear; silu(x) - silu(-x) = x then undoes the activation.
BALLAST = 256.0
CHANNELS = 16  # eight would do, but torch's fast CPU convolution starts above that

_SAME_PIXEL, _MEAN_OF_PAIR, _BILINEAR = (0.0, 1.0, 0.0), (0.0, 0.5, 0.5), (0.25, 0.5, 0.25)
_SAME_FRAME, _BLEND_FRAMES = (0.0, 0.0, 1.0), (0.0, 0.5, 0.5)


@torch.no_grad()
def build_resampler() -> AutoencoderKLHunyuanVideo:
    """Latents are RGB at half the size and a quarter of the frame rate."""
    vae = AutoencoderKLHunyuanVideo(
        latent_channels=3,
        down_block_types=("HunyuanVideoDownBlock3D",) * 3,
        up_block_types=("HunyuanVideoUpBlock3D",) * 3,
        block_out_channels=(CHANNELS,) * 3,
        layers_per_block=0,
        norm_num_groups=1,
        scaling_factor=1.0,
        spatial_compression_ratio=2,
        mid_block_add_attention=False,
    )
    # With zero weights every residual block is the identity.
    for parameter in vae.parameters():
        parameter.zero_()
    signs = torch.cat([torch.eye(3), -torch.eye(3), torch.zeros(CHANNELS - 6, 3)])
    for coder in (vae.encoder, vae.decoder):
        _set_filter(coder.conv_in.conv, signs, _SAME_FRAME, _SAME_PIXEL)
        coder.conv_in.conv.bias[-2:] = torch.tensor([BALLAST, -BALLAST])
        coder.conv_norm_out.weight[:6] = BALLAST * (2 / CHANNELS) ** 0.5
        _set_filter(coder.conv_out.conv, signs.T, _SAME_FRAME, _SAME_PIXEL)
    for level, (shrink, grow) in enumerate([(_MEAN_OF_PAIR, _BILINEAR), (_SAME_PIXEL, _SAME_PIXEL)]):
        identity = torch.eye(CHANNELS)
        _set_filter(vae.encoder.down_blocks[level].downsamplers[0].conv.conv, identity, _SAME_FRAME, shrink)
        _set_filter(vae.decoder.up_blocks[level].upsamplers[0].conv.conv, identity, _BLEND_FRAMES, grow)
    nn.init.dirac_(vae.quant_conv.weight)
    nn.init.dirac_(vae.post_quant_conv.weight)
    vae.quant_conv.bias[3:] = -30.0  # the posterior's log variance: sampling adds nothing
    return vae


def _set_filter(conv: nn.Conv3d, mix: Tensor, time: tuple[float, ...], space: tuple[float, ...]) -> None:
    taps = torch.tensor(space)
    conv.weight[: len(mix)] = torch.einsum("oi,t,h,w->oithw", mix, torch.tensor(time), taps, taps)
