"""A file of prompts."""

from pathlib import Path


def read_prompts(path: Path) -> list[str]:
    """One prompt for each line that is not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8")
    if prompts := [line.strip() for line in text.split("\n") if line.strip()]:
        return prompts
    raise ValueError(f"{path} holds no prompts")
