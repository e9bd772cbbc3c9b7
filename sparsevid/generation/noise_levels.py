"""Gives a pipeline's scheduler another shift, or a list of noise levels."""

import inspect
from typing import Any

import numpy as np

from ..recipes.options import Generation


def set_noise_levels(pipe: Any, generation: Generation) -> None:
    if generation.flow_shift is None and generation.sigmas is None:
        return
    scheduler, config = pipe.scheduler, pipe.scheduler.config
    if type(scheduler).__name__ == "MiniMaxH3Scheduler":
        if generation.sigmas is not None:
            raise ValueError(f"{type(pipe).__name__} has a second schedule for its sound, so it takes no --sigmas")
        scheduler.set_shift(generation.flow_shift)
        return
    key = "flow_shift" if config.get("use_flow_sigmas") else "shift" if "Flow" in type(scheduler).__name__ else None
    if key is None or config.get("use_karras_sigmas"):
        raise ValueError(f"{type(pipe).__name__} has no flow schedule, so it takes no --flow-shift or --sigmas")
    changes: dict[str, Any] = {key: generation.flow_shift or 1.0, "use_dynamic_shifting": False}
    if generation.sigmas is not None and "shift_terminal" in config:
        changes["shift_terminal"] = None
    pipe.scheduler = type(scheduler).from_config(config, **changes)
    if generation.sigmas is not None:
        pipe.scheduler.__class__ = _with_fixed_sigmas(type(scheduler), generation.sigmas)


def _with_fixed_sigmas(scheduler_class: Any, levels: tuple[float, ...]) -> Any:
    """Few pipelines pass sigmas on, but most schedulers take them. A class, since LTX-2 copies its scheduler."""
    if "sigmas" not in inspect.signature(scheduler_class.set_timesteps).parameters:
        raise ValueError(f"this version of diffusers' {scheduler_class.__name__} takes no --sigmas")

    def set_timesteps(
        self: Any, num_inference_steps: Any = None, device: Any = None, sigmas: Any = None, **_: Any
    ) -> None:
        scheduler_class.set_timesteps(self, device=device, sigmas=np.array(levels))

    return type(scheduler_class.__name__, (scheduler_class,), {"set_timesteps": set_timesteps})
