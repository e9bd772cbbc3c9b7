"""Takes over the attention call inside a stock processor, and leaves it everything else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .operators import video_attention


class InterceptAttention(torch.overrides.TorchFunctionMode):
    def __init__(self, handle: Tensor, layout: Tensor, squares_padding_mask: bool) -> None:
        super().__init__()
        self.handle, self.layout, self.squares_padding_mask = handle, layout, squares_padding_mask
        self.samples_seen = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func is Tensor.unflatten:  # torch.compile cannot trace the method's super() call under a mode
            return torch.unflatten(*args, **kwargs)
        # HunyuanVideo 1.5 repeats its key mask into a square and ANDs that with its transpose. Only padded
        # queries see the difference, and nothing reads them, so the key mask is kept as it is.
        if self.squares_padding_mask and func in (Tensor.repeat, Tensor.__and__) and _is_key_mask(args[0]):
            return args[0]
        return func(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if dropout_p or is_causal or enable_gqa:
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if torch.is_autocast_enabled(query.device.type):  # as SDPA itself would
            dtype = torch.get_autocast_dtype(query.device.type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        out = video_attention(self.handle, self.layout, self.samples_seen, query, key, value, attn_mask, scale)
        self.samples_seen += query.shape[0]
        return out.transpose(1, 2)


def _is_key_mask(x: Tensor) -> bool:
    return x.dtype == torch.bool and x.ndim == 4 and x.shape[1] == x.shape[2] == 1
