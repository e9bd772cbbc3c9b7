"""What a back end provides."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .problem import BlockShape, Case, Problem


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
