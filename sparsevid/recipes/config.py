"""Config files: the user's own, the recipe beside each video, and the presets of configs/."""

import os
from typing import Any

from ..settings import Settings
from .options import parse_values, split_values
from .presets import find_file
from .yaml_files import reading_yaml

RECORD_KEYS = ("versions", "stats")  # in a video's recipe, these tell what happened and ask for nothing


def read_config(config: str | os.PathLike[str]) -> dict[str, Any]:
    with reading_yaml(find_file(config)) as content:
        values = parse_values({key: value for key, value in content.items() if key not in RECORD_KEYS})
        split_values(values)
    return values


def read_settings(config: str | os.PathLike[str]) -> Settings:
    return split_values(read_config(config))[0]
