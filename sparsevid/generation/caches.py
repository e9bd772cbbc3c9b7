"""Step caches, which are diffusers' and cache-dit's, and the count of the steps that they skip."""

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import diffusers
import torch
from diffusers.hooks import pyramid_attention_broadcast

from ..hosts.diffusers.adapter import transformers_of
from ..hosts.diffusers.attachment import attention_modules
from ..models.catalogue import pipeline_facts
from ..recipes.recipe import Cache
from ..runtime.stats import Stats

_CONFIGS = {
    "first-block": "FirstBlockCacheConfig",
    "taylorseer": "TaylorSeerCacheConfig",
    "mag": "MagCacheConfig",
    "sea": "SeaCacheConfig",
    "pab": "PyramidAttentionBroadcastConfig",
    "faster": "FasterCacheConfig",
}
_BY_TIMESTEP = ("pab", "faster")
# Before diffusers 0.44, those two ask a callback for the timestep, and have one state for all guidance branches.
_KNOWS_BRANCHES = hasattr(pyramid_attention_broadcast, "StateManager")
_NEVER_DONE = 10**6  # steps, so that MagCache's calibration neither prints nor forgets its ratios


def check_cache(cache: Cache, name: str, classes: Iterable[type]) -> None:
    """`name` is the pipeline's, and `classes` are its own or its blocks'."""
    is_classic = issubclass(getattr(diffusers, name), diffusers.DiffusionPipeline)
    if cache.name == "cache-dit":
        if not is_classic:
            raise ValueError(f"{name} is modular, and cache-dit takes only classic pipelines")
        if importlib.util.find_spec("cache_dit") is None:
            raise ImportError("--cache cache-dit needs that package: pip install cache-dit")
    elif not hasattr(diffusers, _CONFIGS[cache.name]):
        raise ValueError(f"the {cache.name} cache needs a newer diffusers than {diffusers.__version__}")
    elif not any("cache_context" in inspect.getsource(each) for each in classes):
        way_out = "--cache cache-dit may suit it" if is_classic else "a newer diffusers may"
        raise ValueError(f"{name} does not support diffusers' step caches; {way_out}")
    elif cache.name == "sea" and not pipeline_facts(name).takes_sea_cache:
        raise ValueError(f"diffusers has no sea cache for {name}, only for Wan from text and Cosmos 3")


class StepCache:
    """Of one pipeline. `run_briefly` makes a short video with all the steps."""

    def __init__(self, pipe: Any, stats: Stats, run_briefly: Callable[[], object]) -> None:
        self.pipe, self.stats, self.run_briefly = pipe, stats, run_briefly
        self.transformers: dict[str, Any] = transformers_of(pipe)
        self._layers = {each: len(attention_modules(each)) for each in self.transformers.values()}
        self.cache: Cache | None = None
        self._ratios: dict[str, list[float]] = {}
        self._hooks: list[Any] = []
        self.start()

    def use(self, cache: Cache | None, has_guidance: bool) -> None:
        if cache == self.cache:
            return
        self._remove()
        if cache is None:
            return
        try:
            if cache.name == "mag" and not self._ratios:
                self._calibrate()
            self.cache = cache
            self._enable(cache, has_guidance)
        except (ValueError, AssertionError) as error:  # cache-dit asserts
            self._remove()
            raise ValueError(f"the {cache.name} cache does not suit {type(self.pipe).__name__}: {error}") from None
        self._hooks = [transformer.register_forward_hook(self._count) for transformer in self.transformers.values()]

    def forget_calibration(self) -> None:
        if self._ratios:
            self._remove()
            self._ratios = {}

    def start(self) -> None:
        """Before each video. One that failed has left its state behind."""
        self._forwards = self._skipped = self._calls = 0
        self._timestep: object = None
        for transformer in self.transformers.values():
            if getattr(transformer, "is_cache_enabled", False):
                transformer._reset_stateful_cache()

    def skipped_steps(self) -> tuple[int, int] | None:
        """Of how many. A step with guidance counts by half if one of its two passes was skipped."""
        if self.cache is None or not self._forwards:
            return None
        steps = getattr(self.pipe, "_num_timesteps", None) or len(self.pipe.scheduler.timesteps)
        return round(steps * self._skipped / self._forwards), steps

    @torch.compiler.disable
    def _count(self, transformer: Any, *_: object) -> None:
        """Most caches still run a few blocks of a pass that they skip."""
        calls, self._calls = self._calls, self.stats.sparse_calls + self.stats.dense_calls
        self._forwards += 1
        self._skipped += self._calls - calls <= self._layers[transformer] / 2
        if self.cache and self.cache.name in _BY_TIMESTEP and not _KNOWS_BRANCHES:
            before, self._timestep = self._timestep, self.pipe.current_timestep
            if before is self._timestep:
                raise ValueError(
                    f"the {self.cache.name} cache of diffusers {diffusers.__version__} would mix up this model's "
                    "two passes of guidance: use diffusers 0.44 or later, or another cache"
                )

    def _enable(self, cache: Cache, has_guidance: bool) -> None:
        if cache.name == "cache-dit":
            config = _cache_dit().DBCacheConfig(
                Fn_compute_blocks=min(8, max(min(self._layers.values()) // 4, 1)),
                residual_diff_threshold=cache.strength,
                enable_separate_cfg=None if has_guidance else False,  # it assumes each model's usual guidance
            )
            _cache_dit().enable_cache(self.pipe, cache_config=config)
            return
        for name, transformer in self.transformers.items():
            if cache.name != "mag" or name in self._ratios:  # or that expert serves no step
                transformer.enable_cache(getattr(diffusers, _CONFIGS[cache.name])(**self._options(cache, name)))

    def _options(self, cache: Cache, name: str) -> dict[str, Any]:
        transformer, interval = self.transformers[name], int(cache.strength)
        if cache.name == "taylorseer":
            if not hasattr(transformer, "proj_out"):
                raise ValueError("it has no proj_out")
            # Lite mode extrapolates the output alone. The other keeps two copies of every layer's, and misses Wan's.
            return {"cache_interval": interval, "use_lite_mode": True, "taylor_factors_dtype": transformer.dtype}
        if cache.name in _BY_TIMESTEP:
            # FasterCache's other half, which guesses the unconditional pass, fits only some pipelines' batches.
            own = {"is_guidance_distilled": True, "attention_weight_callback": lambda _: 0.5}
            clock = {} if _KNOWS_BRANCHES else {"current_timestep_callback": lambda: self.pipe.current_timestep}
            return {"spatial_attention_block_skip_range": interval, **clock, **(own if cache.name == "faster" else {})}
        ratios = self._ratios[name] if cache.name == "mag" else None
        return {"threshold": cache.strength} | (
            {"mag_ratios": ratios, "num_inference_steps": len(ratios)} if ratios else {}
        )

    def _calibrate(self) -> None:
        """MagCache needs to know how the size of each step's output changes, which hardly depends on the video."""
        from diffusers.hooks.mag_cache import _MAG_CACHE_LEADER_BLOCK_HOOK as LEADER

        ratios: dict[str, list[float]] = {}

        def note(transformer: Any, *_: object) -> None:
            name = next(name for name, each in self.transformers.items() if each is transformer)
            registries = (vars(module).get("_diffusers_hook") for module in transformer.modules())
            hook = next(filter(None, (registry and registry.get_hook(LEADER) for registry in registries)))
            ratios[name] = max(ratios.get(name, []), list(hook.state_manager.get_state().calibration_ratios), key=len)

        try:
            for transformer in self.transformers.values():
                transformer.enable_cache(diffusers.MagCacheConfig(calibrate=True, num_inference_steps=_NEVER_DONE))
                self._hooks.append(transformer.register_forward_hook(note))
            self.run_briefly()
        finally:
            self._remove()
        self._ratios = ratios

    def _remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self.cache and self.cache.name == "cache-dit":
            _cache_dit().disable_cache(self.pipe)
        for transformer in self.transformers.values():
            if getattr(transformer, "is_cache_enabled", False):
                transformer.disable_cache()
        self.cache, self._hooks = None, []


def _cache_dit() -> Any:
    os.environ.setdefault("CACHE_DIT_LOG_LEVEL", "error")  # it logs to stdout, which --json needs for itself
    return importlib.import_module("cache_dit")
