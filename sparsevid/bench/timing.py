"""Times rivals in turns, so that a change in the machine's speed falls on all alike."""

import statistics
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

from ..ops.devices import synchronized_clock

Name = TypeVar("Name", bound=Hashable)
Work = Callable[[], object]


@torch.no_grad()
def time_interleaved(rivals: Mapping[Name, Work], device: torch.device, rounds: int) -> dict[Name, float]:
    """The median seconds of each, after one untimed round."""
    times: dict[Name, list[float]] = {name: [] for name in rivals}
    for round_number in range(rounds + 1):
        print(f"round {round_number} of {rounds}" if round_number else "warming up", file=sys.stderr)
        for name, work in rivals.items():
            start = synchronized_clock(device)
            work()
            times[name].append(synchronized_clock(device) - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


@torch.no_grad()
def those_that_run(rivals: Mapping[Name, Work]) -> dict[Name, Work]:
    """Leaves out, with a word, the optional rivals that this machine cannot run."""
    running = {}
    for name, work in rivals.items():
        try:
            work()
            running[name] = work
        except Exception as error:  # a missing compiler or kernel may raise anything
            print(f"left out {name}: {str(error).strip().partition(chr(10))[0]}", file=sys.stderr)
    return running
