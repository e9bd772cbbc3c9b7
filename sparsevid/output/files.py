"""Writing files whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def check_writable(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give a file name")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} already exists: choose another name, or pass --overwrite")
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    try:
        with _draft_folder(path) as folder:
            Path(folder, path.name).touch()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A draft to write to, which replaces `path` if the block ends well."""
    with _draft_folder(path) as folder:
        # Absolute and plainly named, so that ffmpeg cannot take it for an option or a URL.
        draft = Path(folder, "draft" + path.suffix.lower()).absolute()
        yield draft
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with written_whole(path) as draft:
        draft.write_bytes(text.encode())


def _draft_folder(path: Path) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix=".sparsevid-", dir=path.parent)
