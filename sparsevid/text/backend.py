"""The "sparsevid" attention implementation. On a padded batch it gives what SDPA gives, at every position."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from ..ops.varlen import Lengths, PackedProblem, attend_packed
from .packing import Packing

NAME = "sparsevid"
PACKED_CALL = "sparsevid_packed_call"  # the keyword under which `unpad` reaches the attention function
_PADDING = "sparsevid_padding"


@dataclass
class PackedCall:
    """One forward of an unpadded model, where each token is a batch row of its own."""

    packing: Packing
    caller: Any  # what `unpad` needs to restore the output
    relative_bias: Tensor | None = None  # T5's first layer computes it for all


def register() -> None:
    AttentionInterface.register(NAME, attention)
    # Without this, models pass no mask at all, and attend to their padding.
    AttentionMaskInterface.register(NAME, attention_mask)


def attention_mask(**arguments: Any) -> Tensor | None:
    """SDPA's mask, with a note on it if lengths say the same. So whatever drops the note stays right."""
    mask, padding = sdpa_mask(**arguments), arguments.get("attention_mask")
    if mask is None or padding is None or torch.compiler.is_compiling():
        return mask
    causal = arguments.get("mask_function", causal_mask_function) is causal_mask_function
    plain = causal or arguments["mask_function"] is bidirectional_mask_function
    if plain and arguments["q_length"] == arguments["kv_length"] == padding.shape[1] > 1:
        packing = Packing(padding)
        # A causal query in a hole sees only part of its sequence.
        if all(packing.lengths.sizes) and not (causal and packing.has_holes):
            setattr(mask, _PADDING, (packing, Packing(packing.started & ~packing.real) if causal else None))
    return mask


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim] and any attention weights."""
    if (call := options.pop(PACKED_CALL, None)) is not None:
        return _attend_tokens(module, call, *_autocast(query, key, value), options), None
    if options.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", False):
        return _attend_eagerly(module, query, key, value, attention_mask, options)
    note = getattr(attention_mask, _PADDING, None)
    if note is None or any(options.get(name) is not None for name in ("position_bias", "softcap", "s_aux")):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    (real, trailing), (q, k, v) = note, (x.transpose(1, 2) for x in _autocast(query, key, value))
    return _attend_padded(real, trailing, q, k, v, options), None


def _attend_padded(real: Packing, trailing: Packing | None, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Tensor:
    """Padded keys are skipped. Padded queries are not, since a head may read them."""
    k, v = real.pack(k), real.pack(v)

    def attend(queries: Tensor, lengths: Lengths, causal: bool) -> Tensor:
        return attend_packed(PackedProblem(queries, k, v, lengths, real.lengths, causal=causal, **_common(q, options)))

    if trailing is None:
        return attend(q.flatten(0, 1), Lengths((q.shape[1],) * len(q)), False).unflatten(0, q.shape[:2])
    # Under a causal mask, padding after a text sees all of it, and padding before it sees nothing.
    return real.pad(attend(real.pack(q), real.lengths, True)) + trailing.pad(
        attend(trailing.pack(q), trailing.lengths, False)
    )


def _attend_tokens(module: Any, call: PackedCall, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Tensor:
    packing, window = call.packing, options.get("sliding_window")
    if getattr(module, "has_relative_attention_bias", False):
        call.relative_bias = module.compute_bias(packing.span, packing.span)[0]
    bias = None if call.relative_bias is None else call.relative_bias.to(q.device)
    if window is not None and window < packing.span:
        bias = q.new_full((1, packing.span, packing.span), -torch.inf).tril(-window)
    positions = packing.offsets.to(q.device) if bias is not None and packing.has_holes else None
    tensors = (q[:, :, 0], k[:, :, 0], v[:, :, 0], packing.lengths, packing.lengths)
    problem = PackedProblem(
        *tensors, causal=_is_causal(module, options), bias=bias, positions=positions, **_common(q, options)
    )
    return attend_packed(problem)[:, None]


def _attend_eagerly(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Any) -> Any:
    """Only the model's own eager function returns attention weights, and it takes an additive mask."""
    if mask is None and q.shape[2] > 1 and _is_causal(module, options):
        mask = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, torch.finfo(q.dtype).min)
    return sys.modules[type(module).__module__].eager_attention_forward(module, q, k, v, mask, **options)


def _common(q: Tensor, options: Any) -> dict[str, Any]:
    scale = options.get("scaling")
    return {"scale": q.shape[-1] ** -0.5 if scale is None else scale, "dropout_p": options.get("dropout", 0.0)}


def _is_causal(module: Any, options: Any) -> bool:
    return getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As SDPA itself would."""
    dtype = torch.get_autocast_dtype(q.device.type) if torch.is_autocast_enabled(q.device.type) else v.dtype
    return q.to(dtype), k.to(dtype), v.to(dtype)
