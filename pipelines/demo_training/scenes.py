"""Random scenes of one shape crossing a gradient, with their captions."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

COLOURS = {
    "red": (0.95, 0.15, 0.15),
    "green": (0.15, 0.85, 0.2),
    "blue": (0.2, 0.45, 1.0),
    "yellow": (1.0, 0.9, 0.15),
    "purple": (0.75, 0.25, 0.95),
    "white": (0.97, 0.97, 0.97),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
WORDS = ("a", "moving", *COLOURS, *SHAPES, *DIRECTIONS)


@dataclass(frozen=True)
class Scene:
    """Lengths are shares of the picture's side."""

    colour: str
    shape: str
    direction: str
    radius: float
    lane: float
    top: tuple[float, ...]
    bottom: tuple[float, ...]

    @classmethod
    def sample(cls, rng: random.Random) -> "Scene":
        return cls(
            colour=rng.choice(list(COLOURS)),
            shape=rng.choice(SHAPES),
            direction=rng.choice(list(DIRECTIONS)),
            radius=rng.uniform(0.17, 0.21),
            lane=rng.uniform(-0.16, 0.16),
            top=tuple(rng.uniform(0.02, 0.2) for _ in range(3)),
            bottom=tuple(rng.uniform(0.1, 0.35) for _ in range(3)),
        )

    def caption(self, rng: random.Random) -> str:
        """Words are left out at random, so that partial and empty prompts work too."""
        if rng.random() < 0.03:
            return ""
        odds = (("a", 0.7), (self.colour, 0.97), (self.shape, 0.97), ("moving", 0.8), (self.direction, 0.97))
        return " ".join(word for word, chance in odds if rng.random() < chance)

    def render(self, times: Tensor, side: int) -> Tensor:
        """[3, len(times), side, side] in -1..1, at `times` in 0..1."""
        axis = (torch.arange(side) + 0.5) / side - 0.5
        along, (dx, dy) = (times[:, None, None] - 0.5) * 0.54, DIRECTIONS[self.direction]
        x = axis[None, None, :] - (along * dx + self.lane * abs(dy))
        y = axis[None, :, None] - (along * dy + self.lane * abs(dx))
        coverage = (0.5 - self._distance_to_edge(x, y) * side).clamp(0, 1)
        top, bottom, colour = (
            torch.tensor(rgb)[:, None, None, None] for rgb in (self.top, self.bottom, COLOURS[self.colour])
        )
        background = torch.lerp(top, bottom, axis[:, None] + 0.5)
        return torch.lerp(background, colour, coverage) * 2 - 1

    def _distance_to_edge(self, x: Tensor, y: Tensor) -> Tensor:
        if self.shape == "circle":
            return torch.hypot(x, y) - self.radius
        if self.shape == "square":
            return torch.maximum(x.abs(), y.abs()) - 0.9 * self.radius
        y = y - 0.3 * self.radius
        return torch.maximum(x.abs() * 0.866 - y * 0.5, y) - 0.65 * self.radius
