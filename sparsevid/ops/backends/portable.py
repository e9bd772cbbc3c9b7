"""The `portable` back end: gathers and torch's own SDPA, for any device that has no kernel of ours.

Each row's kept keys are gathered behind the centroids and the text, and a bias weighs the centroids. SDPA gives no
log-sum-exp, so the tail is corrected for a whole row at once, and the doubts come from the outputs.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...devices import torch_sdpa
from ...masks.sabi import BlockShape, block_count
from ...masks.stages import Stages
from ...masks.tail import Runs, row_step
from ...masks.tokens import MAX_LOGITS, Orders, filled, head_groups, take
from ...masks.tolerance import Keys
from ..backend import Backend, ExtraKeys, Problem
from ..costs import portable_cost

# Wider rows gather each key less often, and longer videos bear them.
BLOCKS_FROM_TOKENS = {0: (256, 32), 2**14: (512, 32), 3 * 2**13: (1024, 32), 2**16: (1024, 64)}
MAX_GATHERED, CACHED_GATHERED = 5 * 2**24, 2**21  # elements of one batch's keys; on a CPU, for each thread
MAX_PADDING = 1.1  # a batch's longest row, over its shortest


class PortableStages(Stages):
    @staticmethod
    def trial_squares(q: Tensor, keys: Keys, runs: Runs, scores: Tensor, thresholds: Tensor, room: float = 1) -> Tensor:
        return Stages.trial_squares(q, keys, runs, scores, thresholds, room if q.is_cpu else room / 2)

    def exact_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return bounded_sdpa(q[:, None], k[:, None], v[:, None], None, scale)[:, 0]


class PortableBackend(Backend):
    name = "portable"
    block_shape = BLOCKS_FROM_TOKENS[0]
    copy_factor = 0.65
    corrects_by_row = True
    takes_sabi = False
    stages = PortableStages()

    def serves(self, device: torch.device) -> bool:
        return True

    def variants(self, device: torch.device, precision: str) -> list[Backend]:
        variant = copy.copy(self)
        variant.cost = portable_cost(device)
        return Backend.variants(variant, device, precision)

    def block_shape_for(self, tokens: int) -> BlockShape:
        return max(shape for least, shape in BLOCKS_FROM_TOKENS.items() if tokens >= least)

    def attend(self, problem: Problem) -> tuple[Tensor, Tensor]:
        return self.attend_in_place_order(problem)

    def attend_ordered(self, problem: Problem, orders: Orders, out: Tensor) -> list[Tensor]:
        lses = []
        for heads in head_groups(problem.k[0], self.copy_factor):
            part, part_orders = problem.of_heads(heads), Orders(orders.q[heads], orders.k[heads])
            lses.append(self._attend_heads(part, part_orders, out[heads]))
            if part.tail and part.doubts is not None:
                part.doubts[0] = _doubts(out[heads], part.tail.v[0]).gather(1, part_orders.q)
        return lses

    def lengths_on_host(self, lengths: Tensor) -> list[int]:
        return lengths.tolist()

    def _attend_heads(self, problem: Problem, orders: Orders, out: Tensor) -> Tensor:
        """Returns `lse`, empty unless the problem needs it. This waits for the device, for the rows' lengths."""
        (heads, queries), (block_q, block_kv), q = orders.q.shape, problem.block_shape, problem.q[0]
        extra, kept = problem.extra_keys(), problem.mask[0].flatten(0, 1)
        table = _table(problem, extra, orders.k)
        lengths, longest_first = kept.sum(1, dtype=torch.float32).sort(descending=True)
        head_of = longest_first // (len(kept) // heads)
        blocks = _blocks(kept.index_select(0, longest_first), head_of, table)
        tokens = filled(orders.q, block_q).view(-1, block_q).index_select(0, longest_first)
        bias, shift = (x.index_select(0, longest_first) for x in _tail_terms(problem, extra, orders.q))
        del extra
        lse = q.new_empty(len(kept) * problem.needs_lse, block_q, dtype=torch.float32)
        most = (CACHED_GATHERED * torch.get_num_threads() if q.is_cpu else MAX_GATHERED) // (block_kv * q.shape[2])
        for rows, width in _batches(self.lengths_on_host(lengths.int() + table.extras), most):
            chosen, places = blocks[rows, :width].flatten(), (head_of[rows, None].expand(-1, block_q), tokens[rows])
            k, v, mask = (x.index_select(0, chosen).view(len(places[1]), 1, width * block_kv, -1) for x in table[:3])
            if problem.tail:
                mask[:, 0, : problem.centroids, 0] = bias[rows]
                v[:, :, : problem.centroids] += shift[rows, None, None]
            own = q[places][:, None]
            attended = bounded_sdpa(own, k, v, mask.mT, problem.scale)[:, 0]
            if problem.needs_lse:
                lse[longest_first[rows]] = found = _lse(own, k, mask.mT, problem.scale)[:, 0]
                attended = attended.masked_fill(found[..., None] == -torch.inf, 0)
            out[places] = attended
            del k, v, mask, own, attended
        return lse.view(heads, len(lse) // heads * block_q)[:, :queries]


class _Table(NamedTuple):
    """Blocks of keys, head after head: its centroids and text, which are the `extras`, its columns, and a blank."""

    k: Tensor  # [blocks, keys, dim]
    v: Tensor
    bias: Tensor  # [blocks, keys]: -inf for what fills a block up
    extras: int


def _table(problem: Problem, extra: ExtraKeys, order: Tensor) -> _Table:
    (heads, keys), block = order.shape, problem.block_shape[1]
    count, extras = len(extra.bias), block_count(len(extra.bias), block)
    video = slice(extras * block, extras * block + keys)
    tensors = []
    for own, beside in ((problem.k, extra.k), (problem.v, extra.v)):
        tensors.append(own.new_zeros(heads, (extras + problem.columns + 1) * block, own.shape[3]))
        tensors[-1][:, :count], tensors[-1][:, video] = beside[0], take(own[0], order)
    bias = problem.q.new_full(tensors[0].shape[:2], -torch.inf)
    bias[:, :count], bias[:, video] = 0, 0
    k, v, bias = (x.unflatten(1, (-1, block)).flatten(0, 1) for x in (*tensors, bias))
    return _Table(k, v, bias, extras)


def _blocks(kept: Tensor, head_of: Tensor, table: _Table) -> Tensor:
    """[rows, extras + columns + 1]: each row's places in the table, with the blank to fill up."""
    rows, size = len(kept), table.extras + kept.shape[1] + 1
    places = torch.arange(size, dtype=torch.float32, device=kept.device)
    is_seen = torch.cat([kept.new_ones(rows, table.extras), kept, kept.new_ones(rows, 1)], 1)
    return torch.where(is_seen, places, size - 1).sort().values.int() + (head_of[:, None] * size).int()


def _tail_terms(problem: Problem, extra: ExtraKeys, order: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: its centroids' bias, and what their values gain."""
    rows, tail, dtype = problem.mask[..., 0].numel(), problem.tail, problem.q.dtype
    if tail is None:
        return problem.q.new_empty(rows, 0), problem.q.new_empty(rows, 0)
    block_q = problem.block_shape[0]
    sample = take(problem.q[0], order[:, :: row_step(block_q)])[None]
    boost, shift = tail.row_correction(sample, block_q, problem.scale)
    hidden = problem.mask.index_select(3, extra.block[: problem.centroids])
    bias = (extra.bias[: problem.centroids] + boost).to(dtype).masked_fill_(hidden, -torch.inf)
    if dtype == torch.float16:  # which the shift must not carry the values past
        room = torch.finfo(dtype).max - tail.v.abs().amax(2, keepdim=True).float()
        shift = shift.clamp(-room / 2, room / 2)
    return bias.view(rows, -1), shift.to(dtype).view(rows, -1)


def _batches(widths: list[int], most: int) -> Iterator[tuple[slice, int]]:
    """Rows of like length, with no more than `most` blocks in all. `widths` descend."""
    first = 0
    while first < len(widths):
        width = max(widths[first], 1)
        rows = range(first + 1, min(first + most // width, len(widths)))
        stop = next((row for row in rows if widths[row] * MAX_PADDING < widths[first]), max(rows.stop, rows.start))
        yield slice(first, stop), width
        first = stop


def _doubts(out: Tensor, mean_values: Tensor) -> Tensor:
    """A query that has lost its key gets an average of many values, which lies unusually near their centre."""
    distance = torch.linalg.vector_norm(out - mean_values.mean(1, keepdim=True), dim=2, dtype=torch.float32)
    return (1 - distance / distance.mean(1, keepdim=True)).clamp(min=0).square()


def bounded_sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """For [batch, 1, tokens, dim]. Where SDPA may build all the scores, it gets a few queries at a time."""
    if _streams(q):
        return torch_sdpa(q, k, v, bias, scale=scale)
    out = torch.empty_like(q)
    for batch, queries in _pieces(q, k):
        own_bias = None if bias is None else bias[batch]
        out[batch, :, queries] = torch_sdpa(q[batch, :, queries], k[batch], v[batch], own_bias, scale=scale)
    return out


def _streams(q: Tensor) -> bool:
    """Whether SDPA is known to hold no score matrix. On Apple, AMD and Intel that depends on the release."""
    return q.is_cpu or (q.device.type in ("cuda", "meta") and not torch.version.hip and q.shape[3] % 8 == 0)


def _lse(q: Tensor, k: Tensor, bias: Tensor, scale: float) -> Tensor:
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    for batch, queries in _pieces(q, k):
        lse[batch, :, queries] = (q[batch, :, queries].float() @ k[batch].float().mT * scale + bias[batch]).logsumexp(3)
    return lse


def _pieces(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice]]:
    queries = max(1, MAX_LOGITS // k.shape[2])
    batch = max(1, queries // q.shape[2])
    for first, first_query in itertools.product(range(0, len(q), batch), range(0, q.shape[2], queries)):
        yield slice(first, first + batch), slice(first_query, first_query + queries)
