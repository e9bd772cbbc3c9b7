"""Generate a video with sparse attention."""

import argparse
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..devices import find_device
from ..recipes.recipe import GENERATION_NAMES, OPTIONS, Generation, split_values
from ..settings import SETTING_NAMES, Settings
from .flags import add_config_flag, add_flags, configured_values, quieten_libraries

if TYPE_CHECKING:
    from ..generation.renderer import Renderer
    from ..generation.videos import Recipe
    from ..recipes.text_files import Prompt

MAX_VIDEOS = 10_000


@dataclasses.dataclass(frozen=True)
class Job:
    prompt: str
    seed: int
    recipe: "Recipe"
    wanted_path: Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", help=OPTIONS["prompt"].help)
    source.add_argument(
        "--prompts", type=Path, metavar="FILE", help="one prompt per line, or a .csv with the columns prompt and image"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help=".mp4 or .gif (default: out.mp4, out-2.mp4, ...)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each video")
    add_config_flag(parser)
    parser.add_argument("--ulysses", type=int, default=1, metavar="N", help="share the work among N torchrun processes")
    add_flags(parser, "generation", ("seeds", "compare", *GENERATION_NAMES))
    add_flags(parser, "attention", SETTING_NAMES)


def run(arguments: argparse.Namespace) -> None:
    from ..generation.demo import check_vocabulary, with_demo_defaults
    from ..generation.videos import find_place
    from ..recipes.config_files import with_published_values
    from ..recipes.text_files import first_image, read_prompts

    listed = read_prompts(arguments.prompts) if arguments.prompts else []
    values = configured_values(arguments, has_images=any(prompt.image for prompt in listed))
    (settings, generation), prompts = split_values(values), listed or [_only_prompt(values)]
    prompts = [prompt._replace(image=prompt.image or generation.image) for prompt in prompts]
    generation = dataclasses.replace(generation, image=first_image(prompts, None))
    generation = with_published_values(with_demo_defaults(generation))
    jobs = _jobs(arguments, prompts, values, generation, settings)
    check_vocabulary(generation, {job.prompt for job in jobs})
    rules = {
        "overwrite": arguments.overwrite,
        "gives_way": arguments.output is None,
        "resumes": len(jobs) > 1 or arguments.prompts is not None,
    }
    places = [find_place(job.wanted_path, job.recipe, **rules) for job in jobs]
    device = find_device(generation.device)
    if arguments.ulysses > 1 and generation.cache and not generation.cache.has_interval:
        name = generation.cache.name
        raise ValueError(f"{name} lets each process skip other steps, which would hang --ulysses: use taylorseer")

    # Imported last, so that the mistakes above are reported at once.
    from ..generation.renderer import Renderer
    from ..generation.speedups import check_launch, is_main_process, process_group
    from ..hosts.diffusers.enable import BlitzProcessor

    check_launch(arguments.ulysses)
    BlitzProcessor(**vars(settings))  # raises for a back end that is missing
    writes, renderer = is_main_process(), None
    quieten_libraries(demo=generation.model is None)
    with contextlib.ExitStack() as stack:
        for job, place in zip(jobs, places, strict=True):
            if place.is_finished:
                if writes:
                    _tell(arguments, job, place.path, f"Kept {place.path}, which is finished", {"kept": True})
                continue
            if renderer is None:
                device = stack.enter_context(process_group(arguments.ulysses, device))
                renderer = Renderer(generation.with_absolute_paths(), device, arguments.ulysses)
            _make(arguments, renderer, job, place.path, settings, writes)


def _only_prompt(values: dict[str, Any]) -> "Prompt":
    from ..recipes.text_files import Prompt, names_a_file

    if "prompt" not in values:
        raise ValueError("a prompt is required: give one, or --prompts FILE, or a --config that holds one")
    if not (text := values["prompt"]):
        raise ValueError("the prompt is empty")
    if " " not in text and names_a_file(text):
        raise ValueError(f"to read the prompts from {text}, give --prompts {text}")
    return Prompt(text)


def _jobs(
    arguments: argparse.Namespace,
    prompts: list["Prompt"],
    values: dict[str, Any],
    generation: Generation,
    settings: Settings,
) -> list[Job]:
    from ..generation.input_files import by_content, contents_of
    from ..generation.videos import Recipe

    seeds, path = values.get("seeds", (generation.seed,)), _output_path(arguments)
    if len(prompts) * len(seeds) > MAX_VIDEOS:
        raise ValueError(f"that is {len(prompts) * len(seeds)} videos, and the limit is {MAX_VIDEOS}")
    jobs, generation = [], generation.with_absolute_paths()
    shared = contents_of(generation) | ({"model": by_content(generation.model)} if generation.model else {})
    images = {image: by_content(image) for image in {prompt.image for prompt in prompts} if image}
    for number, (prompt, image) in enumerate(prompts, 1):
        own = dataclasses.replace(generation, image=image).with_absolute_paths()
        contents = shared | ({"image": images[image]} if image else {})
        for seed in seeds:
            options = vars(dataclasses.replace(own, seed=seed))
            recipe = {"prompt": prompt, **options, **vars(settings), "compare": values.get("compare")}
            stem = path.stem + (f"-{number:03}" if arguments.prompts else "") + f"-seed{seed}" * ("seeds" in values)
            jobs.append(Job(prompt, seed, Recipe(recipe, contents), path.with_stem(stem)))
    return jobs


def _output_path(arguments: argparse.Namespace) -> Path:
    from ..generation.videos import SUFFIXES

    default = "out.gif" if str(arguments.config).lower().endswith(".gif.yaml") else "out.mp4"
    path = (arguments.output or Path(default)).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"the output must be a file name that ends in {' or '.join(SUFFIXES)}, not {path}")
    return path


def _make(
    arguments: argparse.Namespace, renderer: "Renderer", job: Job, path: Path, settings: Settings, writes: bool
) -> None:
    from ..generation.comparison import render_one, render_pair
    from ..generation.videos import save

    renderer.pipe.set_progress_bar_config(disable=not writes)
    renderer.start_from(job.recipe.values["image"])
    render = render_pair if job.recipe.values["compare"] else render_one
    clip, stats, summary = render(renderer, job.prompt, job.seed, settings, job.recipe.values["cache"])
    if writes:
        path = save(path, clip, job.recipe, stats, overwrite=arguments.overwrite)
        _tell(arguments, job, path, f"Wrote {path}: {summary}", {"kept": False, **stats})


def _tell(arguments: argparse.Namespace, job: Job, path: Path, text: str, facts: dict[str, Any]) -> None:
    line = json.dumps({"video": str(path), "prompt": job.prompt, "seed": job.seed, **facts})
    print(line if arguments.json else text, flush=True)
