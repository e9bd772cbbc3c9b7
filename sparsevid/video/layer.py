"""The attention processor that wraps one layer's stock processor."""

import copy
import functools
import inspect
from typing import TYPE_CHECKING, Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor, nn

from .intercept import InterceptAttention
from .parallel import check_parallel_config

if TYPE_CHECKING:
    from .attachment import Attachment


class SparseLayer:
    handle: Tensor  # the attachment gives one, and a new one to a copy

    def __init__(self, stock: Any, attachment: "Attachment") -> None:
        self.stock, self.attachment = stock, attachment
        # Only the native back end is sure to call SDPA. `stock` keeps the user's choice for dense calls.
        self.pinned = copy.copy(stock)
        self.pinned._attention_backend = AttentionBackendName.NATIVE

    # diffusers sets these two on whatever processor has them; like the stock one, this may not.
    @property
    def _attention_backend(self) -> Any:
        return self.stock._attention_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.stock._attention_backend = backend

    @property
    def _parallel_config(self) -> Any:
        return self.stock._parallel_config

    @_parallel_config.setter
    def _parallel_config(self, config: Any) -> None:
        check_parallel_config(config)
        self.stock._parallel_config = self.pinned._parallel_config = config

    def run(self, attn: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        attachment = self.attachment
        layout, model = getattr(attachment.this_thread, "layout", None), attachment.model
        if torch.is_grad_enabled() and (hidden_states.requires_grad or any(p.requires_grad for p in attn.parameters())):
            reason = "gradients needed"
        elif layout is None:
            reason = "called outside transformer(...)"
        elif model.own_sparsity_argument and kwargs.get(model.own_sparsity_argument) is not None:
            reason = "the model's own sparsity"
        else:
            if attachment.replicates_text():
                kwargs["attention_mask"] = None  # it covers this rank's tokens only; the operator rebuilds it
            mode = InterceptAttention(self.handle, layout, model.squares_padding_mask)
            with mode:
                out = self.pinned(attn, hidden_states, *args, **kwargs)
            if not mode.samples_seen:
                attachment.count_bypass("no plain SDPA call")
            return out
        if attachment.replicates_text():
            raise RuntimeError(f"this model's context parallelism runs for inference only ({reason})")
        attachment.count_bypass(reason)
        return self.stock(attn, hidden_states, *args, **kwargs)

    def dense(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        """The call that the stock processor would have made."""
        if not hasattr(self.stock, "_attention_backend"):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return dispatch_attention_fn(q, k, v, mask, scale=scale, backend=self._attention_backend).transpose(1, 2)

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_layer, (type(self.stock),), {k: v for k, v in vars(self).items() if k != "handle"}


def wrap(stock: Any, attachment: "Attachment") -> SparseLayer:
    stock_class: type = type(stock)
    return _layer_class(stock_class)(stock, attachment)


def _empty_layer(stock_class: type) -> SparseLayer:
    return object.__new__(_layer_class(stock_class))


@functools.cache
def _layer_class(stock_class: type) -> type[SparseLayer]:
    """Attention modules drop the keywords that their processor's signature lacks, RoPE among them."""

    def __call__(self: SparseLayer, attn: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.run(attn, hidden_states, *args, **kwargs)

    vars(__call__)["__signature__"] = inspect.signature(stock_class.__call__)
    return type(f"Sparse{stock_class.__name__}", (SparseLayer,), {"__call__": __call__})
