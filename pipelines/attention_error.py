"""The error of sparse attention on learned attention over real footage.

    python pipelines/attention_error.py CLIP [CLIP ...]

DINOv2-small runs on eight frames of each clip, and the frames' queries, keys and values are joined into one
sequence per head. It is an image model, so it stands in for a video model and does not replace one.
"""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import imageio.v3 as iio
import torch
from einops import rearrange
from torch import Tensor
from transformers import AutoModel

from sparsevid import sparse_attention
from sparsevid.generation.quality import PERCEPTUAL_MODEL, dinov2_pixels
from sparsevid.tables import format_table

GRID, PATCH = (8, 24, 40), 14
FRAMES = slice(10, 34, 3)
HEADS = {2: [0, 3], 5: [1, 4], 8: [2, 5], 11: [3, 0]}  # by layer
SPARSITIES = (0.5, 0.8, 0.9)
NO_FRAME = (0, 0, 0, 0)
METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "frame auto": {"frame": "auto"},
    "ranking pooled": {"ranking": "pooled"},
    "tail 64": {"tail": 64},
    "order tiles": {"order": "tiles"},
    "plain": {"order": "raster", "ranking": "pooled", "tail": 0},
    "128x256, tail 128": {"block_shape": (128, 256), "tail": 128},
    "128x512, tail 128": {"block_shape": (128, 512), "tail": 128},
}


class AttentionInputs(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_layer: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.by_layer.append(torch.stack(args[:3]))
        return func(*args, **kwargs or {})


def footage_qkv(clip: str) -> Tensor:
    """[3, 1, heads, tokens, dim], without the class token."""
    frames = torch.stack(
        [torch.tensor(frame) for frame in itertools.islice(iio.imiter(clip, plugin="FFMPEG"), FRAMES.stop)]
    )
    model = AutoModel.from_pretrained(PERCEPTUAL_MODEL)
    with AttentionInputs() as seen:
        model(pixel_values=dinov2_pixels(frames[FRAMES], (GRID[1] * PATCH, GRID[2] * PATCH)))
    chosen = torch.cat([seen.by_layer[layer][:, :, heads, 1:] for layer, heads in HEADS.items()], 2)
    return rearrange(chosen, "part frame head token dim -> part 1 head (frame token) dim")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clips", nargs="+")
    errors: dict[tuple[str, float], list[float]] = defaultdict(list)
    for clip in parser.parse_args().clips:
        q, k, v = footage_qkv(clip)
        dense = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        for (method, settings), sparsity in itertools.product(METHODS.items(), SPARSITIES):
            out = sparse_attention(q, k, v, grid=GRID, sparsity=sparsity, **{"frame": NO_FRAME, **settings})
            errors[method, sparsity] += ((out - dense).norm(dim=(2, 3)) / dense.norm(dim=(2, 3)))[0].tolist()
    print(
        format_table([{"method": m, **{str(s): statistics.fmean(errors[m, s]) for s in SPARSITIES}} for m in METHODS])
    )


if __name__ == "__main__":
    main()
