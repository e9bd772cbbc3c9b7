"""An operator takes only tensors, numbers and strings. This turns a forward's inputs and samples into those."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..masks.layout import MAX_SEGMENTS, Layout, Segment, Video
from .call import Sample

# The tensors and whole numbers that a forward was given, and lists of them, by name.
Inputs = Mapping[str, Any]

_SEGMENT_SIZE = 5
SAMPLE_SIZE = 3 + MAX_SEGMENTS * _SEGMENT_SIZE
_OPEN = _NO_LENGTH = -1


def flattened(inputs: Inputs) -> tuple[str, list[Tensor], list[int]]:
    """The paths of the tensors and then of the numbers, such as "shapes.0.2", and both. The rest is dropped."""
    leaves = [leaf for name, value in inputs.items() for leaf in _leaves(name, value)]
    tensors = {path: value.detach() for path, value in leaves if isinstance(value, Tensor)}
    numbers = {path: value for path, value in leaves if isinstance(value, int) and not isinstance(value, bool)}
    return " ".join([*tensors, *numbers]), list(tensors.values()), list(numbers.values())


def tensors_in(inputs: Inputs) -> list[Tensor]:
    return [leaf for name, value in inputs.items() for _, leaf in _leaves(name, value) if isinstance(leaf, Tensor)]


def _leaves(path: str, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, (list, tuple)):
        return [(path, value)]
    return [leaf for place, item in enumerate(value) for leaf in _leaves(f"{path}.{place}", item)]


def rebuilt(paths: str, tensors: list[Tensor], numbers: list[int]) -> Inputs:
    tree: dict[str, Any] = {}
    for path, value in zip(paths.split(), [*tensors, *numbers], strict=True):
        *parents, name = path.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return {name: _as_list(value) for name, value in tree.items()}


def _as_list(node: Any) -> Any:
    return [_as_list(node[place]) for place in sorted(node, key=int)] if isinstance(node, dict) else node


def segment_numbers(segments: Sequence[Segment]) -> list[int]:
    """A segment of no frames is exact."""
    numbers: list[int] = []
    for segment in segments:
        if isinstance(segment, Video):
            # torch 2.8 traces neither a named tuple's slices nor its properties.
            numbers += [segment.frames, segment.height, segment.width, *segment.given]
        else:
            numbers += [0, 0, 0, 0, _OPEN if segment is ... else segment]
    return numbers


def layout_from(numbers: Sequence[int]) -> Layout:
    return Layout(*_segments(numbers))


def _segments(numbers: Sequence[int]) -> Iterator[Segment]:
    for start in range(0, len(numbers), _SEGMENT_SIZE):
        frames, height, width, leading, last = numbers[start : start + _SEGMENT_SIZE]
        yield Video(frames, height, width, (leading, last)) if frames else ... if last == _OPEN else last


def packed(samples: list[Sample]) -> Tensor:
    """A CPU tensor of one width, which a compiled graph can pass from layer to layer without specialising on it."""
    rows = []
    for layout, noise, length in samples:
        numbers = segment_numbers(layout.segments)
        row = [noise, _NO_LENGTH if length is None else length, len(numbers), *numbers]
        rows.append(row + [0] * (SAMPLE_SIZE - len(row)))
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def unpacked(rows: Tensor) -> list[Sample]:
    return [
        Sample(layout_from(list(map(int, numbers[: int(used)]))), noise, None if length == _NO_LENGTH else int(length))
        for noise, length, used, *numbers in rows.tolist()
    ]
