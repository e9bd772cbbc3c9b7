"""Attention over packed sequences of different lengths. Tensors are [tokens, heads, dim]."""

from .api import attend_packed, varlen_attention
from .problem import Lengths, PackedProblem

__all__ = ["Lengths", "PackedProblem", "attend_packed", "varlen_attention"]
