"""Generate a video with sparse attention."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ..generation.prompts import read_prompts
from ..ops.devices import find_device
from ..output.files import check_writable, free_name
from ..recipes.options import GENERATION_NAMES, split_values
from ..settings import SETTING_NAMES, overlaid
from .flags import add_flags, given_values, quieten_libraries

if TYPE_CHECKING:
    from ..generation.renderer import Render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help='for the demo model, such as "a red circle moving left"')
    source.add_argument("--prompts", type=Path, metavar="FILE", help="one prompt per line; the videos are numbered")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help=".mp4 or .gif (default: out.mp4, out-2.mp4, ...)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    parser.add_argument("--compare", action="store_true", help="also render dense, and write dense | sparse")
    parser.add_argument("--config", metavar="FILE", help="YAML file or preset name; flags override it")
    parser.add_argument("--ulysses", type=int, default=1, metavar="N", help="share the work among N torchrun processes")
    add_flags(parser, "generation", GENERATION_NAMES)
    add_flags(parser, "attention", SETTING_NAMES)


def run(arguments: argparse.Namespace) -> None:
    from ..generation.demo import check_vocabulary, with_demo_defaults
    from ..recipes.config import read_config

    config = read_config(arguments.config) if arguments.config else {}
    settings, generation = split_values(overlaid(config, given_values(arguments)))
    generation = with_demo_defaults(generation)
    prompts = read_prompts(arguments.prompts) if arguments.prompts else [arguments.prompt.strip()]
    if not all(prompts):
        raise ValueError("the prompt is empty")
    check_vocabulary(generation, prompts)
    paths = _output_paths(arguments, len(prompts))
    device = find_device(generation.device)

    # Imported last, so that the mistakes above are reported at once.
    from ..generation import distributed
    from ..generation.renderer import Renderer
    from ..video.enable import enable
    from ..video.processor import BlitzProcessor

    distributed.check_launch(arguments.ulysses)
    processor, writes = BlitzProcessor(**vars(settings)), distributed.is_main_process()
    quieten_libraries(demo=generation.model is None)
    with distributed.process_group(arguments.ulysses, device) as device:
        renderer = Renderer(generation, device)
        enable(renderer.pipe, processor)
        if arguments.ulysses > 1:
            distributed.enable_ulysses(renderer.pipe, arguments.ulysses, device)
        for prompt, path in zip(prompts, paths, strict=True):
            processor.stats.reset()
            renderer.pipe.set_progress_bar_config(desc="sparse", disable=not writes)
            sparse, dense = renderer.render(prompt, generation.seed), None
            if arguments.compare:
                enable(renderer.pipe, sparsity=0)  # the stock result, from the very kernel of the dense steps
                renderer.pipe.set_progress_bar_config(desc="dense ", disable=not writes)
                dense = renderer.render(prompt, generation.seed)
                enable(renderer.pipe, processor)
            if writes:
                # A file that appeared during the render is not ours to replace.
                _save(path if arguments.overwrite else free_name(path), sparse, dense, str(processor.stats))


def _output_paths(arguments: argparse.Namespace, count: int) -> list[Path]:
    from ..generation.clip import SUFFIXES

    path = (arguments.output or Path("out.mp4")).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"the output must be a file name that ends in {' or '.join(SUFFIXES)}, not {path}")
    paths = [path.with_stem(f"{path.stem}-{n:03}") for n in range(1, count + 1)] if arguments.prompts else [path]
    for each in paths:
        # The default name gives way to an existing file by itself.
        check_writable(each, arguments.overwrite or arguments.output is None)
    return paths


def _save(path: Path, sparse: "Render", dense: "Render | None", stats: str) -> None:
    from ..generation.clip import Clip, side_by_side
    from ..generation.quality import psnr

    clip = sparse.clip
    if dense is not None:
        clip = Clip(side_by_side(dense.clip.frames, clip.frames), clip.fps, clip.sound)
    clip.save(path)
    frames, height, width, _ = sparse.clip.frames.shape
    print(f"Wrote {path}: {frames} frames of {width}x{height} in {sparse.seconds:.1f} s; {stats}")
    if dense is not None:
        print(
            f"Dense (left) took {dense.seconds:.1f} s. Speed-up {dense.seconds / sparse.seconds:.2f}x end to end, "
            f"{dense.transformer_seconds / sparse.transformer_seconds:.2f}x in the transformer; "
            f"PSNR {psnr(dense.clip.frames, sparse.clip.frames):.1f} dB"
        )
