"""Stands in for the part of `torchvision.transforms` that Cosmos uses."""

import torch


class InterpolationMode:
    NEAREST = "nearest"


class functional:
    @staticmethod
    def resize(image, size, interpolation):
        return torch.nn.functional.interpolate(image, size, mode=interpolation)
