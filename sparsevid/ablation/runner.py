"""Renders the runs of a sweep that the store lacks."""

import dataclasses
import functools
import sys

import numpy as np
import torch

from ..generation import quality
from ..generation.clip import Clip, side_by_side
from ..generation.renderer import Renderer
from ..ops.devices import peak_memory
from ..settings import Settings
from ..video.enable import enable
from ..video.processor import BlitzProcessor
from .probe import Probe
from .store import Run, Store, run_id
from .sweep import Sweep

PREVIEW_HEIGHT = 240
DIFFERENCE_GAIN = 8
# Through the processor too, so that it is timed alike and uses the very kernel of the other runs' dense steps.
DENSE = Settings(sparsity=0)


class Runner:
    def __init__(self, sweep: Sweep, store: Store, device: torch.device, perceptual: bool) -> None:
        self.sweep, self.store, self.device = sweep, store, device
        self.perceptual = quality.PerceptualDistance() if perceptual else None
        self.warm: set[Settings] = set()

    @functools.cached_property
    def renderer(self) -> Renderer:
        renderer = Renderer(self.sweep.generation, self.device)
        renderer.pipe.set_progress_bar_config(leave=False, disable=None)
        return renderer

    def run_missing(self) -> None:
        """A failed run is recorded, and tried again by the next call."""
        runs = [(*scene, settings) for scene in self.sweep.scenes for settings in (None, *self.sweep.settings)]
        for number, (prompt, seed, settings) in enumerate(runs, 1):
            identifier = run_id(prompt, seed, settings)
            if self.store.is_done(identifier):
                continue
            renderer, label = self.renderer, self.sweep.label(settings) if settings else "dense"
            print(f"[{number}/{len(runs)}] {label}, seed {seed}: {prompt!r}", file=sys.stderr)
            run = Run(prompt, seed, vars(settings) if settings else None)
            try:
                self._measure(renderer, identifier, run, settings)
            except Exception as error:  # out of memory, a frame over budget, ...: the other runs may still work
                run.error = f"{type(error).__name__}: {' '.join(str(error).split())}"
                print(f"  failed: {run.error}", file=sys.stderr)
            self.store.save(identifier, run)

    def _measure(self, renderer: Renderer, identifier: str, run: Run, settings: Settings | None) -> None:
        dense_id = run_id(run.prompt, run.seed, None)
        if settings and not self.store.is_done(dense_id):
            raise RuntimeError("its dense run failed")
        self._warm_up(renderer, run, settings or DENSE)
        processor = enable(renderer.pipe, BlitzProcessor(**vars(settings or DENSE)))
        processor.router.observer = probe = Probe()
        with peak_memory(self.device) as peak:
            render = renderer.render(run.prompt, run.seed)
        render.clip.save(self.store.video(identifier))
        run.layer_errors, run.mask = probe.layer_errors(), probe.mask
        run.metrics = {
            "backend": processor.stats.backend,
            "density": processor.stats.density,
            "attention_error": processor.stats.error or 0.0,
            "sparse_calls": processor.stats.sparse_calls,
            "seconds": render.seconds - probe.own_seconds,
            "attention_seconds": probe.attention_seconds,
            "peak_memory_mb": peak.bytes / 2**20,
        }
        if settings is None:
            self.store.save_frames(identifier, render.clip.frames)
            return
        dense, sparse = self.store.load_frames(dense_id), render.clip.frames
        measures = {
            "psnr": quality.psnr,
            "ssim": quality.ssim,
            "flicker": quality.flicker,
            "perceptual": self.perceptual,
        }
        run.metrics |= {name: measure(dense, sparse) for name, measure in measures.items() if measure}
        Clip(_preview(dense, sparse), render.clip.fps).save(self.store.video(identifier, ".preview.mp4"))

    def _warm_up(self, renderer: Renderer, run: Run, settings: Settings) -> None:
        """Two untimed steps take the cost of compiling, self-checks and cold caches."""
        if settings not in self.warm:
            enable(renderer.pipe, BlitzProcessor(**vars(dataclasses.replace(settings, dense_above=1))))
            renderer.call(run.prompt, run.seed, num_inference_steps=2, output_type="latent" if self.warm else "np")
            self.warm.add(settings)


def _preview(dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    step = -(-dense.shape[1] // PREVIEW_HEIGHT)
    height, width = (size // step // 2 * 2 * step for size in dense.shape[1:3])
    dense, sparse = (video[:, :height:step, :width:step] for video in (dense, sparse))
    difference = (np.abs(sparse.astype(np.int16) - dense) * DIFFERENCE_GAIN).clip(max=255).astype(np.uint8)
    return side_by_side(dense, sparse, difference)
