"""Takes over the attention call inside the user's processor, and leaves it everything else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from ..ops.sdpa import torch_sdpa
from ..routing.function import as_autocast_would, needs_gradients
from ..routing.operators import video_attention
from ..routing.reasons import Reason


class Interception(TorchFunctionMode):
    """For one call of one processor."""

    def __init__(self, handle: Tensor, layout: Tensor, squares_padding_mask: bool, takes_block_mask: bool) -> None:
        super().__init__()
        self.handle, self.layout, self.squares_padding_mask = handle, layout, squares_padding_mask
        self.takes_block_mask = takes_block_mask
        self.dense_backend = ""  # the one that the processor asked diffusers for, if not SDPA
        self.samples_seen = 0
        self.why_none_seen = Reason.NO_SDPA

    def run(self, processor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Beneath all other modes, so that those see SDPA first, as on stock. diffusers' guiders rely on that."""
        return _call_under([self, *_get_current_function_mode_stack()], processor, args, kwargs)

    def outside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        others = [mode for mode in _get_current_function_mode_stack() if mode is not self]
        return _call_under(others, function, args, kwargs)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch_sdpa:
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
        is_trained = needs_gradients(query, key, value, attn_mask)
        if is_trained or dropout_p or is_causal or query.ndim != 4:
            self.why_none_seen = Reason.GRADIENTS if is_trained else Reason.NO_SDPA
            return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        query, key, value = as_autocast_would(query, key, value)
        place = self.handle, self.layout, self.samples_seen
        out = video_attention(*place, query, key, value, attn_mask, scale, self.dense_backend)
        self.samples_seen += query.shape[0]
        return out.transpose(1, 2)


def current_interception() -> Interception | None:
    """None outside an attached processor, and also inside the call that was taken over."""
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, Interception):
            return mode
    return None


def is_watched() -> bool:
    """Whether another mode is on, other than the one that sets a default device."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def _call_under(modes: list[TorchFunctionMode], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    before = _replace_modes(modes)
    try:
        return function(*args, **kwargs)
    finally:
        _replace_modes(before)


def _replace_modes(modes: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    before = _get_current_function_mode_stack()
    for _ in before:
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
    return before


def _is_key_mask(x: Tensor) -> bool:
    return x.dtype == torch.bool and x.ndim == 4 and x.shape[1] == x.shape[2] == 1
