"""The results folder. Each run is a file of its own, written whole as the run ends."""

import functools
import hashlib
import json
import sys
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import snapshot_download

from ..generation.input_files import by_content, contents_of, fingerprint
from ..generation.pipeline_spec import PipelineSpec
from ..generation.videos import versions
from ..generation.weights import transformer_files
from ..output import write_text, written_whole
from ..recipes.config_files import with_dense_warm_up
from ..recipes.recipe import Generation
from ..settings import changed_settings
from .sweep import Scene, Variant

FORMAT = 3
LOCK = ".lock"
# Fingerprints of the demo model: as 0.1 saved it, and with the same weights under their present names.
_SAME_MODEL = {"34bb4fb2aad97c10": "9e3f6519358cafdf"}


@dataclass
class Run:
    """One prompt and seed, at one setting; dense where `settings` is None."""

    prompt: str
    seed: int
    settings: dict[str, Any] | None
    error: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    layer_errors: list[list[float | None]] = field(default_factory=list)  # [step][layer]; None where dense
    mask: dict[str, Any] | None = None
    cache: str | None = None
    dense_reasons: dict[str, int] = field(default_factory=dict)
    made_by: str | None = None  # the versions; format 1 has them in the manifest
    process: str | None = None  # in format 2, whose dense timings it is compared with
    format: int = FORMAT
    image: str | None = None  # the prompt's own
    image_content: str | None = None
    timings: list[list[float]] = field(default_factory=list)  # each as in `Pair`

    @property
    def scene(self) -> tuple[Any, ...]:
        """What it shares with its dense twin."""
        return self.prompt, self.seed, self.image_content, self.made_by


class Pair(NamedTuple):
    """The seconds of a run, and of its dense twin shortly before it."""

    dense: float
    dense_attention: float
    own: float
    own_attention: float


def made_by(found: dict[str, str] | None = None) -> str:
    return ", ".join(f"{name} {version}" for name, version in (found or versions()).items())


def prepare_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file: --output takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "sweep.json").exists() and any(not file.name.startswith(".") for file in folder.iterdir()):
        raise ValueError(f"{folder} holds other files: give a new or empty folder")


class Store:
    def __init__(self, folder: Path, identity: dict[str, Any], only_reports: bool = False) -> None:
        self.folder, self.made_by, manifest = folder, made_by(), folder / "sweep.json"
        stored: dict[str, Any] = {"format": FORMAT, "identity": identity}
        if manifest.exists():
            stored = _read_manifest(manifest)
        if stored["format"] > FORMAT:
            raise ValueError(f"{folder} is in format {stored['format']}, and this sparsevid reads up to {FORMAT}")
        if stored["format"] == 1:
            hosts = {name: stored["identity"][name] for name in ("torch", "diffusers")}
            stored["format_1_made_by"] = made_by({"sparsevid": "0.1.0", **hosts})
        self.content_of = functools.cache(by_content)
        self.runs = self._read_runs(stored.get("format_1_made_by"))
        if only_reports and all(run.made_by != self.made_by for run in self.runs.values()):
            identity = {**stored["identity"], "model": identity["model"]}  # a preset may have changed since
        self.identity = identity
        if any(run.error is None for run in self.runs.values()):
            self._check_same(stored["identity"], identity)
        write_text(manifest, json.dumps({**stored, "format": FORMAT, "identity": identity}, indent=1))
        for name in ("runs", "videos"):
            (folder / name).mkdir(exist_ok=True)

    def _read_runs(self, format_1_made_by: str | None) -> dict[str, Run]:
        runs = {}
        for path in sorted(self.folder.glob("runs/*.json")):
            try:
                run = Run(**{"made_by": format_1_made_by, **json.loads(path.read_bytes())})
                if run.format < 3 and run.settings:
                    run.settings = with_dense_warm_up(run.settings)
                runs[path.stem] = run
            except (ValueError, TypeError):
                print(f"{path} is damaged, and is passed over", file=sys.stderr)
        return runs

    def _check_same(self, stored: dict[str, Any], identity: dict[str, Any]) -> None:
        earlier = {**stored, "model": _SAME_MODEL.get(stored["model"], stored["model"])}
        for name, now in identity.items():
            # 0.2 knew a URL by its text, which cannot be compared with content.
            if (before := earlier.get(name)) != now and "://" not in str(before):
                raise ValueError(
                    f"{self.folder} holds results with another {name} ({before}, now {now}): use a new folder"
                )

    def id_of(self, scene: Scene, variant: Variant | None) -> str:
        """A digest, so that no prompt reaches a file name. Other versions give other ids, and so overwrite nothing."""
        how = variant and [changed_settings(variant.settings), variant.cache and str(variant.cache)]
        key = [scene.prompt, scene.seed, how, self.made_by, scene.image and self.content_of(scene.image)]
        return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]

    def save(self, identifier: str, run: Run) -> None:
        write_text(self.folder / "runs" / f"{identifier}.json", json.dumps(vars(run)))
        self.runs[identifier] = run

    def pairs_of(self, run: Run) -> list[Pair]:
        """Format 2 has the dense timings of each process, and format 1 one for each prompt and seed."""
        if run.format >= 3:
            return [Pair(*timing) for timing in run.timings]
        twins = (x for x in self.runs.values() if x.scene == run.scene and x.settings is None and x.error is None)
        dense = self._timings_of(run.process) if run.process else list(map(timing_of, twins))
        return [Pair(*min(dense), *timing_of(run))] if dense else []

    def _timings_of(self, process: str) -> list[list[float]]:
        try:
            return json.loads((self.folder / "timings" / f"{process}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return []

    def video(self, identifier: str, suffix: str = ".mp4") -> Path:
        return self.folder / "videos" / f"{identifier}{suffix}"

    def save_frames(self, identifier: str, frames: np.ndarray) -> None:
        """Without loss, so that runs after a resume are measured against the same pixels."""
        with written_whole(self.video(identifier, ".npz")) as draft:
            np.savez_compressed(draft, frames=frames)

    def load_frames(self, identifier: str) -> np.ndarray | None:
        """None if they are missing or damaged."""
        try:
            with self.video(identifier, ".npz").open("rb") as file:
                return np.load(file)["frames"]
        except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            return None


def timing_of(run: Run) -> list[float]:
    return [run.metrics["seconds"], run.metrics["attention_seconds"]]


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def identity_of(spec: PipelineSpec, generation: Generation, device: torch.device) -> dict[str, Any]:
    """Files count by their content, so that a model may move but not change."""
    identity = {
        **vars(generation),
        "model": fingerprint(_folder_of(spec, generation)),
        "device": device.type
        if device.type in ("cpu", "mps")
        else torch.get_device_module(device).get_device_name(device),
    }
    return json.loads(json.dumps(identity | contents_of(generation)))


def _folder_of(spec: PipelineSpec, generation: Generation) -> Path:
    if Path(spec.source).is_dir():
        return Path(spec.source)
    replaced = dict.fromkeys(transformer_files(spec, generation))  # and so not fetched
    if not spec.is_modular:
        return Path(DiffusionPipeline.download(spec.source, **replaced))
    needed = [spec.pipeline_class.config_name, *(f"{name}/*" for name in spec.classes if name not in replaced)]
    return Path(snapshot_download(spec.source, allow_patterns=needed))
