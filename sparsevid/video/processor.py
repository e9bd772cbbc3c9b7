"""`BlitzProcessor`: the one-liner.

`set_attn_processor` tells a processor nothing about the model. But given a dict, it first takes its
length and then pops an entry for each attention module. So this is a dict whose `__len__` finds the
transformer in its caller, attaches to it, and fills itself with the result. Nothing else in sparsevid
relies on that method's insides, and tests/video/test_processor.py pins them.
"""

import os
import sys
from typing import Any, NoReturn

from ..config import read_settings
from ..ops.registry import BACKENDS, BackendError
from ..settings import Settings, overlaid
from .attachment import attach
from .route import Router
from .stats import Stats


class BlitzProcessor(dict[str, Any]):
    """Sparse attention for `transformer.set_attn_processor`. Keywords are the fields of `Settings`.

    Give a `sparsity`, which is 0.5 by default, or a `tolerance`: the relative error that each call aims for.
    """

    def __init__(self, sparsity: float | None = None, **settings: Any) -> None:
        super().__init__()
        self.router = Router(Settings().updated({"sparsity": sparsity, **settings}))
        if (backend := BACKENDS.get(self.settings.backend)) and (reason := backend.why_missing()):
            raise BackendError(f"the {backend.name} back end cannot be used: {reason}")

    @classmethod
    def from_config(cls, config: str | os.PathLike[str], **overrides: Any) -> "BlitzProcessor":
        """From the attention settings of a YAML file, or of a preset by its name."""
        return cls(**overlaid(vars(read_settings(config)), overrides))

    @property
    def settings(self) -> Settings:
        return self.router.settings

    @property
    def stats(self) -> Stats:
        return self.router.stats

    def __len__(self) -> int:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "set_attn_processor":
            transformer = caller.f_locals["self"]
            attach(transformer, self.router)
            self.clear()
            self.update(transformer.attn_processors)
        return super().__len__()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a BlitzProcessor attaches to a whole transformer: pass it alone to transformer.set_attn_processor, "
            "or call sparsevid.enable"
        )

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __repr__(self) -> str:
        return f"BlitzProcessor({', '.join(f'{name}={value!r}' for name, value in vars(self.settings).items())})"
