"""`enable`, `disable` and `stats`, for a whole pipeline or a bare transformer."""

from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from ..routing.stats import Stats
from ..text.unpad import repad
from .attachment import attach, attachment_of, attention_modules, detach
from .encoders import safe_encoders, unpad_encoders
from .pipelines import transformers_of, uncompiled
from .processor import BlitzProcessor


def enable(
    target: DiffusionPipeline | nn.Module,
    processor: BlitzProcessor | None = None,
    /,
    *,
    unpad_text: bool = True,
    **settings: Any,
) -> BlitzProcessor:
    """Speed up every transformer of `target`.

    Args:
        target: A diffusers pipeline, classic or modular, or a bare transformer.
        processor: The processor to attach; by default one made from `settings`.
        unpad_text: Whether a pipeline's text encoders skip their padding too, where that leaves the video the same.
        settings: The keywords of `BlitzProcessor`.

    Returns:
        The processor, which holds the stats.
    """
    if processor is not None and (settings or not isinstance(processor, BlitzProcessor)):
        raise TypeError("give enable either a BlitzProcessor or keyword settings, such as sparsity=0.8")
    processor, transformers = processor or BlitzProcessor(**settings), _transformers(target)
    for transformer in transformers:
        attention_modules(transformer)  # so that none is changed if one is refused
    for transformer in transformers:
        attach(transformer, processor.router)
    for encoder in safe_encoders(target):
        repad(encoder)
    if unpad_text:
        unpad_encoders(target)
    return processor


def disable(target: DiffusionPipeline | nn.Module) -> None:
    """Undo `enable` or `set_attn_processor(BlitzProcessor(...))`."""
    for transformer in _transformers(target):
        detach(transformer)
    for encoder in safe_encoders(target):
        repad(encoder)


def stats(target: DiffusionPipeline | nn.Module) -> Stats:
    """The stats of the processor that is attached to `target`, a pipeline or a transformer."""
    attachments = filter(None, map(attachment_of, _transformers(target)))
    found = {id(a.runtime.router): a.runtime.router.stats for a in attachments}
    if not found:
        raise ValueError(f"sparsevid is not attached to this {type(target).__name__}")
    if len(found) > 1:
        raise ValueError("this pipeline's transformers have different processors: ask for one transformer's stats")
    return found.popitem()[1]


def _transformers(target: DiffusionPipeline | nn.Module) -> list[nn.Module]:
    if isinstance(target, nn.Module):
        return [uncompiled(target)]
    if not hasattr(target, "components"):
        raise TypeError(f"expected a diffusers pipeline or transformer, not {type(target).__name__}")
    if transformers := transformers_of(target):
        return list(transformers.values())
    raise ValueError(f"{type(target).__name__} has no transformer to speed up")
