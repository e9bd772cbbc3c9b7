"""On the demo model: the dense warm-up against a sparsity that rises as the noise falls, for equal attention work.

python pipelines/warm_up.py [--steps 4 16 50]
"""

import argparse
from statistics import fmean
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

import sparsevid
from sparsevid.generation.demo import DEMO_MODEL
from sparsevid.generation.quality import psnr
from sparsevid.output.tables import format_table

PROMPTS = ("a red circle moving left", "a yellow triangle moving up", "a blue square moving right")
DENSITY, DENSE_ABOVE, EARLY_DENSITY = 0.2, 0.95, 0.5


def schedules(noise: np.ndarray) -> dict[str, np.ndarray]:
    """Each step's density. All have the same sum, and a dense first step."""
    early = noise > DENSE_ABOVE
    warm_up = np.where(early, 1, DENSITY)
    spare = warm_up[1:].sum()
    late_density = (spare - EARLY_DENSITY * early[1:].sum()) / (~early).sum()
    slope = noise[1:] ** 4
    return {
        "dense warm-up": warm_up,
        "two levels": np.r_[1, np.where(early[1:], EARLY_DENSITY, late_density)],
        "smooth": np.r_[1, DENSITY + (spare - DENSITY * len(slope)) * slope / slope.sum()],
    }


def render(pipe: Any, prompt: str, densities: np.ndarray) -> np.ndarray:
    processor = sparsevid.enable(pipe, sparsity=0, dense_above=1)

    def next_step(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        processor.sparsity = float(1 - densities[(step + 1) % len(densities)])
        return tensors

    size = {"height": 128, "width": 128, "num_frames": 61, "num_inference_steps": len(densities)}
    generator = torch.Generator().manual_seed(0)
    frames = pipe(prompt=prompt, **size, generator=generator, callback_on_step_end=next_step, output_type="np").frames
    return (frames[0].clip(0, 1) * 255).round().astype(np.uint8)


def compare(pipe: Any, steps: int) -> dict[str, Any]:
    dense = [render(pipe, prompt, np.ones(steps)) for prompt in PROMPTS]
    row: dict[str, Any] = {"steps": steps}
    for name, densities in schedules(pipe.scheduler.sigmas[:-1].numpy()).items():
        row["mean density"] = float(densities.mean())
        row[name] = fmean(psnr(a, render(pipe, prompt, densities)) for a, prompt in zip(dense, PROMPTS, strict=True))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", nargs="+", type=int, default=[4, 16, 50])
    arguments, pipe = parser.parse_args(), DiffusionPipeline.from_pretrained(DEMO_MODEL)
    pipe.set_progress_bar_config(disable=True)
    for steps in arguments.steps:
        print(format_table([compare(pipe, steps)]), flush=True)


if __name__ == "__main__":
    main()
