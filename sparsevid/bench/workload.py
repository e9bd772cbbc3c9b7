"""The tensors that a benchmark runs on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..masks.select import select_sabi
from ..ops.backend import Backend
from ..ops.problem import BlockShape
from ..ops.registry import BackendError, choose_backend
from ..ops.sabi import block_count


@dataclass(frozen=True)
class Workload:
    device: torch.device
    dtype: torch.dtype
    heads: int
    tokens: int
    dim: int
    sparsities: tuple[float, ...]
    rounds: int
    backend: str = "auto"
    precision: str = "auto"

    @property
    def dense_flop(self) -> int:
        return 4 * self.heads * self.tokens**2 * self.dim

    def kernel(self, block_shape: BlockShape | None = None) -> Backend:
        if backend := choose_backend(self.backend, self.device, self.dtype, self.dim, block_shape, self.precision):
            return backend
        raise BackendError(f"there is no kernel to time on {self.device}: see `sparsevid info`")

    def qkv(self) -> tuple[Tensor, ...]:
        generator = torch.Generator(self.device).manual_seed(0)
        shape = (3, 1, self.heads, self.tokens, self.dim)
        return torch.randn(shape, generator=generator, device=self.device, dtype=self.dtype).unbind()

    def random_sabi(self, sparsity: float, block_shape: BlockShape, frame: tuple[int, int, int, int]) -> Tensor:
        shape = (1, self.heads, *(block_count(self.tokens, block) for block in block_shape))
        scores = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return select_sabi(scores, sparsity, frame).to(self.device)
