"""Measure speed against quality over a sweep of settings."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from ..ops.devices import find_device
from ..output.files import write_text
from ..output.tables import format_table, write_csv
from ..recipes.options import GENERATION_NAMES
from .flags import add_flags, given_values, quieten_libraries

if TYPE_CHECKING:
    from ..ablation.store import Store
    from ..ablation.sweep import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", nargs="?", help="YAML file or preset name (default: a short sweep)")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="give it again to resume")
    parser.add_argument("--min-psnr", type=float, default=30.0, metavar="DB", help="quality floor (default: 30)")
    parser.add_argument("--perceptual", action="store_true", help="also measure DINOv2 feature distance")
    add_flags(parser, "generation", GENERATION_NAMES)


def run(arguments: argparse.Namespace) -> None:
    import filelock

    from ..ablation.store import LOCK, Store, prepare_folder
    from ..ablation.sweep import read_sweep
    from ..generation.demo import check_vocabulary, with_demo_defaults

    sweep = read_sweep(arguments.sweep or ("video" if arguments.model else "demo"), given_values(arguments))
    sweep = dataclasses.replace(sweep, generation=with_demo_defaults(sweep.generation))
    check_vocabulary(sweep.generation, sweep.prompts)
    device, folder = find_device(sweep.generation.device), arguments.output.expanduser()

    # Imported last, so that the mistakes above are reported at once.
    from ..ablation.identity import identity_of
    from ..ablation.runner import Runner
    from ..generation.loading import find_pipeline_class
    from ..video.processor import BlitzProcessor

    for settings in sweep.settings:
        BlitzProcessor(**vars(settings))  # raises for a back end that is missing
    find_pipeline_class(sweep.generation)
    quieten_libraries(demo=sweep.generation.model is None)
    prepare_folder(folder)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another sweep is writing to {folder}") from None
    with lock:
        store = Store(folder, identity_of(sweep.generation, device))
        Runner(sweep, store, device, arguments.perceptual).run_missing()
        _report(sweep, store, arguments.min_psnr)


def _report(sweep: "Sweep", store: "Store", min_psnr: float) -> None:
    from ..ablation import summary
    from ..ablation.report import render_report

    outcomes, folder = summary.collect(sweep, store), store.folder
    best = summary.fastest_above(outcomes, min_psnr)
    write_csv(folder / "results.csv", summary.csv_rows(outcomes))
    write_text(folder / "report.html", render_report(sweep, store, outcomes, best, min_psnr))
    print(format_table(summary.summary_rows(outcomes)))
    print(f"\nWrote {folder / 'report.html'} and {folder / 'results.csv'}")
    if best:
        write_text(folder / "best.yaml", summary.config_text(sweep, best))
        print(
            f"Fastest at {min_psnr:g} dB or more: {best.label}, {best.point[0]:.2f}x; saved as {folder / 'best.yaml'}"
        )
    else:
        (folder / "best.yaml").unlink(missing_ok=True)  # it answered another floor
        print(f"No setting reaches {min_psnr:g} dB")
    if all(outcome.failed == len(outcome.runs) for outcome in outcomes):
        raise ValueError("every run failed; the reasons are above and in results.csv")
