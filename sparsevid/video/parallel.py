"""Ulysses context parallelism for HunyuanVideo, which has no plan in diffusers.

Each rank holds a shard of the video and all of the text. So after the all-to-all, attention sees
[video 0, text, video 1, text, ...], and is computed on [video, text].
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from torch import Tensor, nn

from .layout import SampleLayout

VIDEO_ONLY_PLAN = {
    "rope": {index: ContextParallelInput(split_dim=0, expected_dims=2, split_output=True) for index in (0, 1)},
    "x_embedder": {0: ContextParallelInput(split_dim=1, expected_dims=3, split_output=True)},
    "proj_out": ContextParallelOutput(gather_dim=1, expected_dims=3),
}


def context_parallel_of(owner: Any) -> Any:
    return getattr(getattr(owner, "_parallel_config", None), "context_parallel_config", None)


def check_parallel_config(config: Any) -> None:
    context = getattr(config, "context_parallel_config", None)
    if context is not None and context.ring_degree > 1:
        raise ValueError(
            f"sparsevid cannot run under ring attention (ring_degree={context.ring_degree}), where no rank "
            "sees all the keys to choose from: use ulysses_degree instead"
        )


def shard_sizes(tokens: int, ranks: int) -> list[int]:
    """As tensor_split cuts them."""
    return [tokens // ranks + (rank < tokens % ranks) for rank in range(ranks)]


def attend_with_replicated_text(
    attend: Callable[..., Tensor], ranks: int, samples: list[SampleLayout], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    video = math.prod(samples[0].grid)
    text, shards = (q.shape[2] - video) // ranks, shard_sizes(video, ranks)

    def gathered(x: Tensor) -> Tensor:
        parts = x.split([size for shard in shards for size in (shard, text)], 2)
        return torch.cat([*parts[::2], parts[1]], 2)

    positions = torch.arange(video + text, device=q.device)
    mask = torch.stack([positions < video + sample.text_length for sample in samples])[:, None, None]
    *video_outs, text_out = attend(gathered(q), gathered(k), gathered(v), mask).split([*shards, text], 2)
    return torch.cat([part for shard in video_outs for part in (shard, text_out)], 2)


class LocalFirstFrame:
    """A pre-hook for token-replace blocks, whose last argument counts the first frame's tokens."""

    def __init__(self, attachment: Any) -> None:
        self.attachment = attachment

    def __call__(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not self.attachment.replicates_text():
            return None
        context = context_parallel_of(self.attachment.transformer)
        shards = shard_sizes(self.attachment.this_thread.latent_frames * args[-1], context.ulysses_degree)
        rank = context._ulysses_local_rank
        return (*args[:-1], min(max(args[-1] - sum(shards[:rank]), 0), shards[rank]))
