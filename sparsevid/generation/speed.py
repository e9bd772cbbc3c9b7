"""The other ways to go faster, all of them diffusers' own: step caches, dense kernels and compiling."""

import inspect
from collections.abc import Iterable
from typing import Any

import diffusers
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend

from ..recipes.cache import Cache
from ..settings import check_choice
from ..video.attachment import attention_modules
from ..video.pipelines import transformers_of


def check_cache(name: str, classes: Iterable[type]) -> None:
    """`classes` are the pipeline's own, or its blocks'."""
    if not any("cache_context" in inspect.getsource(each) for each in classes):
        raise ValueError(f"{name} does not support diffusers' step caches, so it takes no --cache")


def set_cache(pipe: Any, cache: Cache | None) -> None:
    for transformer in transformers_of(pipe).values():
        if getattr(transformer, "is_cache_enabled", False):
            transformer.disable_cache()
        if cache is None:
            continue
        try:
            transformer.enable_cache(_config(cache, transformer))
        except ValueError as error:
            raise ValueError(f"diffusers has no {cache.name} cache for {type(transformer).__name__}: {error}") from None


def _config(cache: Cache, transformer: Any) -> Any:
    if cache.name == "first-block":
        return diffusers.FirstBlockCacheConfig(threshold=cache.strength)
    if not hasattr(transformer, "proj_out"):
        raise ValueError("it has no proj_out")
    # Lite mode extrapolates the output alone. The other keeps two copies of every layer's, and misses Wan's layers.
    options = {"use_lite_mode": True, "taylor_factors_dtype": transformer.dtype}
    return diffusers.TaylorSeerCacheConfig(cache_interval=int(cache.strength), **options)


def check_attention_backend(name: str) -> None:
    """diffusers also fetches the kernel here, if it is one of the hub's."""
    check_choice("attention_backend", name, [backend.value for backend in AttentionBackendName])
    try:
        with attention_backend(AttentionBackendName(name)):
            pass
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def set_attention_backend(pipe: Any, name: str) -> None:
    """On the video's self-attention only. Other calls keep their masks, which most fast kernels refuse."""
    for transformer in transformers_of(pipe).values():
        for module in attention_modules(transformer).values():
            if not hasattr(module.processor, "_attention_backend"):
                raise ValueError(f"{type(transformer).__name__} takes no --attention-backend")
            module.processor._attention_backend = AttentionBackendName(name)


def compile_blocks(pipe: Any) -> None:
    for transformer in transformers_of(pipe).values():
        (transformer.compile_repeated_blocks if transformer._repeated_blocks else transformer.compile)()
