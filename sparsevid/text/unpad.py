"""`unpad` and `repad`."""

from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from .backbones import BACKBONES, forget_head, is_backbone, judge_head, pack_inputs, pad_outputs
from .backend import NAME

Model = TypeVar("Model", bound=nn.Module)
_ATTRIBUTE = "_sparsevid_unpadding"


def can_unpad(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(is_backbone, model.modules()))


def unpad(model: Model) -> Model:
    """Make a transformers model skip its padding in every layer, in place. `repad` undoes it."""
    if not can_unpad(model):
        raise ValueError(f"sparsevid cannot unpad {type(model).__name__}: it holds none of {', '.join(BACKBONES)}")
    repad(model)
    hooks = []
    implementations: dict[int, tuple[Any, str]] = {}
    for module in model.modules():
        if not isinstance(module, PreTrainedModel) or not can_unpad(module):
            continue
        if is_backbone(module):
            config = module.config.get_text_config()
            implementations.setdefault(id(config), (config, config._attn_implementation))
            config._attn_implementation = NAME
            hooks.append(module.register_forward_pre_hook(pack_inputs, with_kwargs=True))
            hooks.append(module.register_forward_hook(pad_outputs, with_kwargs=True))
        hooks.append(module.register_forward_pre_hook(judge_head, with_kwargs=True, prepend=True))
        hooks.append(module.register_forward_hook(forget_head, always_call=True))
    vars(model)[_ATTRIBUTE] = hooks, list(implementations.values())
    return model


def repad(model: Model) -> Model:
    """Restore a model that `unpad` changed; any other is left as it is."""
    for module in model.modules():
        hooks, implementations = vars(module).pop(_ATTRIBUTE, ((), ()))
        for hook in hooks:
            hook.remove()
        for config, implementation in implementations:
            config._attn_implementation = implementation
    return model
