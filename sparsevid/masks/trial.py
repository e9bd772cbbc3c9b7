"""The error that a few queries would have under each of several masks, from one pass over the keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.gather import MAX_COPY, take
from ..ops.pooling import as_runs, group_means
from ..ops.problem import BlockShape, KeysValues
from ..ops.stages import MAX_LOGITS
from ..ops.tail import Tail
from .sampling import random_signs

CACHED_LOGITS = 2**21  # as many as stay in a processor's cache
SKETCH = 15  # random directions of the values, which keep the length of an error


class Keys(NamedTuple):
    """All that one sample's video queries attend to. `k` and `v` are the video's: [heads, tokens, dim]."""

    k: Tensor
    v: Tensor
    order: Tensor
    text: KeysValues | None
    tail: Tail | None
    block_shape: BlockShape
    scale: float

    def ordered(self, heads: slice) -> "Keys":
        """Those heads, with `k` and `v` copied into their order in fp32."""
        k, v = (take(x[heads], self.order[heads]).float() for x in (self.k, self.v))
        index = slice(None), heads
        text, tail = self.text and self.text.sliced(*index), self.tail and self.tail.sliced(*index)
        return self._replace(k=k, v=v, text=text, tail=tail)


def trial_errors(q: Tensor, keys: Keys, scores: Tensor, thresholds: Tensor) -> Tensor:
    """For each threshold, the relative L2 error if the blocks that score below it are skipped.

    `q` is [heads, queries, dim], and `scores` is [heads, queries, columns].
    """
    heads, queries, dim = q.shape
    at_a_time = max(16, (CACHED_LOGITS if q.is_cpu else MAX_LOGITS) // keys.k.shape[1])
    head_step = max(1, min(at_a_time // queries, MAX_COPY // keys.k[0].numel()))
    sketch = random_signs((heads, dim, SKETCH), q.device)
    sums = torch.zeros(len(thresholds) + 1, device=q.device, dtype=torch.float32)
    for head in range(0, heads, head_step):
        some = slice(head, head + head_step)
        ordered = keys.ordered(some)
        for part, part_scores in zip(q[some].split(at_a_time, 1), scores[some].split(at_a_time, 1), strict=True):
            skipped = (part_scores[:, :, None] < thresholds[:, None]).float()
            sums += _squares(part.float(), ordered, skipped, sketch[some])
    return (sums[:-1] / sums[-1].clamp(min=1e-30)).sqrt()


def _squares(q: Tensor, keys: Keys, skipped: Tensor, sketch: Tensor) -> Tensor:
    """The summed squares of the error under each mask of `skipped`, and last, those of the exact output."""

    def with_one(values: Tensor) -> Tensor:
        """Sketched, and with a last feature of 1, so that a weighted sum carries its own total weight."""
        return torch.nn.functional.pad(values.float() @ sketch, (0, 1), value=1)

    block, scaled = keys.block_shape[1], q.mT * keys.scale
    logits = keys.k @ scaled  # [heads, keys, queries]
    text_k, text_v = (x[0] for x in keys.text) if keys.text else (keys.k[:, :0], keys.v[:, :0])
    text_logits = text_k.float() @ scaled
    peak = torch.cat([logits.amax(1, keepdim=True), text_logits], 1).amax(1, keepdim=True)
    # Each of these is [heads, columns, queries, features].
    exact = as_runs(logits.sub_(peak).exp_(), block, 1).mT @ as_runs(with_one(keys.v), block, 1)
    dense = exact.sum(1) + (text_logits - peak).exp().mT @ with_one(text_v)
    # Outputs are much alike, so the sketch's error on their length does not average out. The blocks' means reveal it.
    rough = (exact[..., -1].mT @ group_means(keys.v, block, torch.float32)) / dense[..., -1:]
    lost_by_sketch = rough.square().sum() * SKETCH - (rough @ sketch).square().sum()
    change = exact.neg_()
    if tail := keys.tail:
        boost, shift = (x[0].float() for x in tail.correction(q[None], keys.scale))
        sizes = (keys.k.shape[1] - torch.arange(tail.k.shape[2], device=q.device) * tail.group).clamp(max=tail.group)
        weights = (tail.k[0].float() @ scaled + boost[:, None] - peak).exp() * sizes[:, None]
        per_column = block // tail.group
        change += as_runs(weights, per_column, 1).mT @ as_runs(with_one(tail.v[0]), per_column, 1)
        change[..., :-1] += as_runs(weights, per_column, 1).sum(2)[..., None] * (shift @ sketch)[:, None]
    sparse = dense[:, :, None] + skipped @ change.transpose(1, 2)  # [heads, queries, masks, features]
    dense, sparse = (x[..., :-1] / x[..., -1:].clamp(min=1e-6) for x in (dense, sparse))
    return torch.cat(
        [(sparse - dense[:, :, None]).square().sum((0, 1, 3)), (dense.square().sum() + lost_by_sketch)[None]]
    )
