"""The results folder. Each run is a file of its own, written whole as the run ends."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..output.files import write_text, written_whole
from ..settings import Settings, changed_settings

FORMAT = 1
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


def run_id(prompt: str, seed: int, settings: Settings | None) -> str:
    """A digest, so that no prompt reaches a file name. Defaults are left out, so that new settings keep old ids."""
    changed = settings and changed_settings(settings)
    return hashlib.sha256(json.dumps([prompt, seed, changed], sort_keys=True).encode()).hexdigest()[:16]


def prepare_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file: --output takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "sweep.json").exists() and any(not file.name.startswith(".") for file in folder.iterdir()):
        raise ValueError(f"{folder} holds other files: give a new or empty folder")


class Store:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder, manifest = folder, folder / "sweep.json"
        if manifest.exists():
            self._check_same(_read_json(manifest), identity)
        write_text(manifest, json.dumps({"format": FORMAT, "identity": identity}, indent=1))
        for name in ("runs", "videos"):
            (folder / name).mkdir(exist_ok=True)

    def _check_same(self, stored: dict[str, Any], identity: dict[str, Any]) -> None:
        if stored["format"] > FORMAT:
            raise ValueError(f"{self.folder} is in format {stored['format']}, and this sparsevid reads up to {FORMAT}")
        if not any(_read_json(file)["error"] is None for file in self.folder.glob("runs/*.json")):
            return  # nothing to mix with
        model = stored["identity"].get("model")
        earlier = {**stored["identity"], "model": _SAME_MODEL.get(model, model)}
        for name, now in identity.items():
            if (before := earlier.get(name)) != now:
                raise ValueError(
                    f"{self.folder} holds results with another {name} ({before}, now {now}): use a new folder"
                )

    def load(self, identifier: str) -> Run | None:
        path = self.folder / "runs" / f"{identifier}.json"
        return (
            Run(**{name: value for name, value in _read_json(path).items() if name != "format"})
            if path.exists()
            else None
        )

    def is_done(self, identifier: str) -> bool:
        return (run := self.load(identifier)) is not None and run.error is None

    def save(self, identifier: str, run: Run) -> None:
        write_text(self.folder / "runs" / f"{identifier}.json", json.dumps({"format": FORMAT, **vars(run)}))

    def video(self, identifier: str, suffix: str = ".mp4") -> Path:
        return self.folder / "videos" / f"{identifier}{suffix}"

    def save_frames(self, identifier: str, frames: np.ndarray) -> None:
        """Without loss, so that runs after a resume are measured against the same pixels."""
        with written_whole(self.video(identifier, ".npz")) as draft:
            np.savez_compressed(draft, frames=frames)

    def load_frames(self, identifier: str) -> np.ndarray:
        with np.load(self.video(identifier, ".npz")) as archive:
            return archive["frames"]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
