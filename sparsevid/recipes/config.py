"""Config files: the user's own, the recipe beside each video, and the presets of configs/."""

import os
from pathlib import Path
from typing import Any

from ..settings import Settings, check_choice
from .options import parse_values, split_values
from .yaml_files import reading_yaml

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package; a checkout holds them beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
RECORD_KEYS = ("versions", "stats")  # in a video's recipe, these tell what happened and ask for nothing


def preset_names(presets: Path = PRESETS) -> list[str]:
    return sorted(file.stem for file in presets.glob("*.yaml"))


def find_file(config: str | os.PathLike[str], presets: Path = PRESETS) -> Path:
    """The file at that path, or else the preset of that name."""
    path = Path(config).expanduser()
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1:
        return path
    check_choice("a config that is no file", str(config).lower(), preset_names(presets))
    return presets / f"{str(config).lower()}.yaml"


def read_config(config: str | os.PathLike[str]) -> dict[str, Any]:
    with reading_yaml(find_file(config)) as content:
        values = parse_values({key: value for key, value in content.items() if key not in RECORD_KEYS})
        split_values(values)
    return values


def read_settings(config: str | os.PathLike[str]) -> Settings:
    return split_values(read_config(config))[0]
