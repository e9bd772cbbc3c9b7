"""The text files that users write."""

import json
import re
from pathlib import Path

MAX_BYTES = 2**20


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("the file is over the limit of 1 MiB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 or UTF-16 text: save it as UTF-8") from None


def read_prompts(path: Path) -> list[str]:
    """One prompt for each line that is not blank."""
    try:
        text = read_text(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file")
    if prompts := [line.strip() for line in re.split("[\r\n]", text) if line.strip()]:
        return prompts
    raise ValueError(f"{path} holds no prompts")
