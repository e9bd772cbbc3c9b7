"""YAML files: the user's own, and the presets of configs/."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..settings import Settings, check_choice
from .options import parse_values, split_values

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package; a checkout holds them beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, so that a prompt such as `no` or `1.10` stays what was typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node)).strip().lower().replace("-", "_")
            if key in mapping:
                raise ValueError(f"{key} is given twice, on line {key_node.start_mark.line + 1} again")
            is_null = isinstance(value_node, yaml.ScalarNode) and not value_node.style
            is_null = is_null and value_node.value.lower() in ("", "~", "null")
            mapping[key] = None if is_null else self.construct_object(value_node, deep=True)
        return {key: value for key, value in mapping.items() if value is not None}


def find_file(config: str | os.PathLike[str], presets: Path) -> Path:
    """The file at that path, or else the preset of that name."""
    path, known = Path(config).expanduser(), {file.stem: file for file in sorted(presets.glob("*.yaml"))}
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1:
        return path
    check_choice("a config that is no file", str(config).lower(), known)
    return known[str(config).lower()]


@contextlib.contextmanager
def reading_yaml(path: Path) -> Iterator[dict[str, Any]]:
    """The file's mapping. Errors raised while it is read or checked name the file."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _TextLoader) or {}
        if not isinstance(content, dict):
            raise ValueError("expected lines of the form 'key: value'")
        yield content
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def read_config(config: str | os.PathLike[str]) -> dict[str, Any]:
    with reading_yaml(find_file(config, PRESETS)) as content:
        values = parse_values(content)
        split_values(values)
    return values


def read_settings(config: str | os.PathLike[str]) -> Settings:
    return split_values(read_config(config))[0]
