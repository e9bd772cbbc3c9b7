"""What a back end provides."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .halving import halving_order, two_means_direction
from .pooling import as_runs
from .problem import BlockShape, Case, Problem
from .tail import estimate_dtype

MAX_LOGITS = 2**26  # at a time


class Backend(ABC):
    name: str
    device_type: str | None = None  # where `auto` tries it
    block_shape: BlockShape = (128, 128)
    tail_group = 32  # keys per centroid
    min_tokens = 4096  # where sparse attention starts to pay
    min_content_tokens = 65536  # where ordering by content starts to pay; tiles serve below

    def why_missing(self) -> str | None:
        """Why it cannot be loaded, and how to get it; None if it can."""
        return None

    def why_unfit(self, case: Case) -> str | None:
        """Why it cannot take such calls; None if it can."""
        return None

    @abstractmethod
    def attend(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """`out` in the queries' dtype, and `lse` in fp32."""

    def dense(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Plain attention, for the text queries."""
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)

    def content_order(self, points: Tensor, block: int, leaf: int) -> Tensor:
        """[heads, tokens] indices that put similar points, fp32 [heads, tokens, features], in one block and leaf."""
        return halving_order(points, block, leaf, two_means_direction)

    def squared_attention(self, q: Tensor, centroids: Tensor, block_q: int) -> Tensor:
        """fp32 [heads, rows, centroids]: each query's softmax over the centroids, squared and summed over its row.

        `q` is [heads, queries, dim]. `centroids` is fp32 [heads, centroids, dim], centred and scaled.
        """
        keys = centroids.to(estimate_dtype(q)).mT
        rows = max(1, MAX_LOGITS // (len(q) * block_q * keys.shape[2]))
        weights = ((part.to(keys.dtype) @ keys).softmax(-1) for part in q.split(rows * block_q, 1))
        return torch.cat([as_runs(part.square_(), block_q, 1).sum(2, dtype=torch.float32) for part in weights], 1)
