"""The dense kernel that the user chose: how its calls reach the interception, and how it is called.

Only torch's own SDPA can be intercepted. So a diffusers back end that is in use, or a function that has replaced
SDPA, gets a switch in front of it. A switch turns calls to SDPA inside an attached processor, and changes nothing
for any other caller or thread. With default settings there is none.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, dispatch_attention_fn
from torch import Tensor
from torch.nn import functional

from ..ops.sdpa import torch_sdpa
from ..routing.function import grouping
from .intercept import current_interception

Kernel = Callable[..., Any]
_IS_SWITCH = "_sparsevid_switches"
_NATIVE = AttentionBackendName.NATIVE
_NATIVE_ARGUMENTS = tuple(_AttentionBackendRegistry._supported_arg_names[_NATIVE])


@torch.compiler.assume_constant_result  # so that it runs while tracing, instead of breaking the graph
def install_switches(*backends: str) -> None:
    """For these back ends, the active one, and any replacement of SDPA."""
    kernels = _AttentionBackendRegistry._backends
    for name in {*map(AttentionBackendName, backends), _AttentionBackendRegistry._active_backend} - {_NATIVE}:
        if not _is_switch(kernels[name]):
            kernels[name] = _backend_switch(kernels[name], AttentionBackendName(name).value)
    sdpa = functional.scaled_dot_product_attention
    if sdpa is not torch_sdpa and not _is_switch(sdpa):
        functional.scaled_dot_product_attention = _sdpa_switch(sdpa)


def attend_densely(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, backend: str) -> Tensor:
    """The call that the processor would have made, on [batch, heads, tokens, dim]."""
    options: dict[str, Any] = grouping(q, k) | ({} if scale is None else {"scale": scale})
    if backend:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return dispatch_attention_fn(q, k, v, mask, backend=AttentionBackendName(backend), **options).transpose(1, 2)
    # By name, since a replacement such as SageAttention orders its arguments otherwise.
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=0.0, is_causal=False, **options)


def _backend_switch(kernel: Kernel, name: str) -> Kernel:
    def switch(**arguments: Any) -> Any:
        interception, mask = current_interception(), arguments.get("attn_mask")
        is_plain = all(key in _NATIVE_ARGUMENTS for key in arguments) and not arguments.get("return_lse")
        if interception is None:
            return kernel(**arguments)
        is_block_mask = not (mask is None or isinstance(mask, Tensor))
        if not is_plain or (is_block_mask and not interception.takes_block_mask):
            return interception.outside(kernel, **arguments)
        if is_block_mask:  # the model's row stands for it
            arguments["attn_mask"] = None
        else:
            interception.dense_backend = name
        return _AttentionBackendRegistry._backends[_NATIVE](**arguments)

    return _marked(switch, kernel)


def _sdpa_switch(replacement: Kernel) -> Kernel:
    def switch(*args: Any, **kwargs: Any) -> Any:
        return (replacement if current_interception() is None else torch_sdpa)(*args, **kwargs)

    return _marked(switch, replacement)


def _marked(switch: Kernel, kernel: Kernel) -> Kernel:
    functools.update_wrapper(switch, kernel, updated=())
    setattr(switch, _IS_SWITCH, switch)
    return switch


def _is_switch(kernel: Kernel) -> bool:
    """A wrapper around a switch may have copied its attributes."""
    return getattr(kernel, _IS_SWITCH, None) is kernel
