"""Keeps layers whose weights are tensor subclasses, such as GGUF's, out of the interception.

Under any torch function mode, reading an attribute of such a tensor sends torch.compile into endless recursion.
A frame that runs eagerly needs this too, since the compiler may take up the frames that it calls.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def shielded(value: Any, outside: Callable[..., Any]) -> Any:
    """`value` itself, unless it is a module that holds such weights."""
    if isinstance(value, nn.Module) and any(type(x) not in (nn.Parameter, Tensor) for x in value.parameters()):
        return _View(value, outside)
    return value


class _View:
    """Of a module. Calls go by way of `outside`."""

    def __init__(self, module: Any, outside: Callable[..., Any]) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_outside", outside)

    def __getattr__(self, name: str) -> Any:
        return shielded(getattr(self._module, name), self._outside)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __getitem__(self, index: int) -> Any:
        return shielded(self._module[index], self._outside)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._outside(self._module, *args, **kwargs)
