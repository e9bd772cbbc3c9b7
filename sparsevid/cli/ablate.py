"""Measure speed against quality over a sweep of settings."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from ..devices import find_device
from ..output import format_table, write_csv, write_text
from ..recipes.recipe import GENERATION_NAMES, parse_values
from ..settings import SETTING_NAMES
from .flags import add_config_flag, add_flags, configured_values, given_texts, quieten_libraries

if TYPE_CHECKING:
    from ..ablation.store import Store
    from ..ablation.sweep import Sweep

_LISTS = ("sparsity", "tolerance", "precision", "cache")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", nargs="?", help="YAML file, or defaults, demo, stack or video (default: a short one)")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="give it again to resume, or to add timings"
    )
    parser.add_argument("--report-only", action="store_true", help="render nothing, and judge what the folder holds")
    parser.add_argument("--min-psnr", type=float, default=30.0, metavar="DB", help="for the worst video (default: 30)")
    parser.add_argument("--perceptual", action="store_true", help="also measure DINOv2 feature distance")
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="a .txt or .csv of prompts, instead of the sweep's"
    )
    add_config_flag(parser)
    add_flags(parser, "generation", ("seeds", *GENERATION_NAMES), _LISTS)
    add_flags(parser, "attention", SETTING_NAMES, _LISTS)


def run(arguments: argparse.Namespace) -> None:
    import filelock

    sweep = _read_sweep(arguments)
    if any(prompt.image for prompt in sweep.prompts):
        sweep = _read_sweep(arguments, has_images=True)
    device, folder = find_device(sweep.generation.device), arguments.output.expanduser()

    # Imported last, so that the mistakes above are reported at once.
    from ..ablation.runner import Runner
    from ..ablation.store import LOCK, Store, identity_of, prepare_folder
    from ..generation.pipeline_spec import find_spec
    from ..hosts.diffusers.enable import BlitzProcessor

    for variant in sweep.variants:
        BlitzProcessor(**vars(variant.settings))  # raises for a back end that is missing
    for cache in {variant.cache.name: variant.cache for variant in sweep.variants if variant.cache}.values():
        find_spec(dataclasses.replace(sweep.first_generation, cache=cache))
    spec = find_spec(sweep.first_generation)
    quieten_libraries(demo=sweep.generation.model is None)
    prepare_folder(folder)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another sweep is writing to {folder}") from None
    with lock:
        store = Store(folder, identity_of(spec, sweep.generation, device), arguments.report_only)
        if not arguments.report_only:
            Runner(sweep, store, device, arguments.perceptual).run()
        _report(sweep, store, arguments.min_psnr)


def _read_sweep(arguments: argparse.Namespace, has_images: bool = False) -> "Sweep":
    from ..ablation.sweep import FIXED_NAMES, SWEPT_NAMES, read_sweep
    from ..generation.demo import check_vocabulary, with_demo_defaults
    from ..recipes.text_files import read_prompts

    flags = parse_values(given_texts(arguments, (*FIXED_NAMES, "seeds")))
    config = configured_values(arguments, flags, has_images)
    flags = {name: config[name] for name in flags} | given_texts(arguments, SWEPT_NAMES)
    flags |= {"prompts": read_prompts(arguments.prompts)} if arguments.prompts else {}
    sweep = read_sweep(arguments.sweep or ("video" if "model" in config else "demo"), config, flags)
    sweep = dataclasses.replace(sweep, generation=with_demo_defaults(sweep.generation))
    check_vocabulary(sweep.first_generation, (prompt.text for prompt in sweep.prompts))
    return sweep


def _report(sweep: "Sweep", store: "Store", min_psnr: float) -> None:
    from ..ablation.advice import advise, config_text
    from ..ablation.report import render_report
    from ..ablation.results import collect, csv_rows, earlier_rows, summary_rows

    results, folder = collect(sweep, store), store.folder
    if not (results.outcomes or results.earlier):
        raise ValueError(f"{folder} holds no results: leave out --report-only")
    advice, best_file = advise(results, min_psnr), folder / "best.yaml"
    write_csv(folder / "results.csv", csv_rows(results))
    write_text(folder / "report.html", render_report(sweep, store, results, advice, min_psnr))
    print(format_table(summary_rows(results)))
    if results.earlier:
        print(f"\nBy other versions, and so not recommended from:\n{format_table(earlier_rows(results))}")
    print(f"\nWrote {folder / 'report.html'} and {folder / 'results.csv'}")
    print(f"{advice.answer}\n{advice.reason}")
    if advice.best:
        write_text(best_file, config_text(sweep, advice))
        print(f"Saved as {best_file}, for `sparsevid generate PROMPT --config {best_file}`")
    elif best_file.exists():
        print(f"{best_file} is from an earlier run.")
    if results.outcomes and all(outcome.failed == len(outcome.runs) for outcome in results.outcomes):
        raise ValueError("every run failed; the reasons are above and in results.csv")
