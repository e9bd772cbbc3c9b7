"""One attention layer: it runs the user's own processor, and takes over its attention call."""

from typing import Any

import torch
from torch import Tensor, nn

from ..routing.reasons import Reason
from .intercept import Interception, is_watched
from .runtime import Runtime
from .shield import shielded


class Layer:
    def __init__(self, processor: Any, runtime: Runtime, handle: Tensor) -> None:
        self.processor, self.runtime, self.handle = processor, runtime, handle

    def run(self, attn: nn.Module, *args: Any, **kwargs: Any) -> Any:
        runtime = self.runtime
        if not runtime.is_attached:  # CogVideoX stores processors while it is fused, and brings them back
            return self.processor(attn, *args, **kwargs)
        if obstacle := self._obstacle(kwargs):
            if runtime.replicates_text():
                raise RuntimeError(f"this model's context parallelism runs for inference only ({obstacle.value})")
            runtime.count_bypass(obstacle)
            return self.processor(attn, *args, **kwargs)

        if runtime.replicates_text():
            kwargs["attention_mask"] = None  # it covers this rank's tokens only; the operator rebuilds it
        model = runtime.model
        interception = Interception(
            self.handle, runtime.forward.layout, model.squares_padding_mask, model.knows_block_mask
        )
        out = interception.run(self.processor, shielded(attn, interception.outside), *args, **kwargs)
        if not interception.samples_seen and not is_watched():  # a guider's mode may have answered the call itself
            runtime.count_bypass(interception.why_none_seen)
        return out

    def _obstacle(self, kwargs: dict[str, Any]) -> Reason | None:
        """Why the call cannot be handed to the router at all."""
        forward, own_sparsity = self.runtime.forward, self.runtime.model.own_sparsity_argument
        if self.runtime.model.knows_block_mask and self.runtime.router.settings.sparsity == 0:
            return Reason.SPARSITY_0  # the operator cannot take the mask, and so cannot make the stock call
        if not getattr(forward, "is_running", False):
            # Checkpointing recomputes blocks during the backward pass.
            return Reason.GRADIENTS if torch.is_grad_enabled() else Reason.OUTSIDE_FORWARD
        if forward.needs_gradients:
            return Reason.GRADIENTS
        if forward.layout is None:
            return Reason.UNKNOWN_LAYOUT
        return Reason.OWN_SPARSITY if own_sparsity and kwargs.get(own_sparsity) is not None else None
