"""Settings as attributes, for the objects that users hold."""

from typing import Any

from ..ops.registry import BACKENDS, BackendError
from ..settings import SETTING_NAMES, Settings
from .router import Router
from .stats import Stats


class Adjustable:
    """A new value applies from the next attention call on."""

    router: Router

    @property
    def settings(self) -> Settings:
        return self.router.settings

    @property
    def stats(self) -> Stats:
        return self.router.stats

    def __getattr__(self, name: str) -> Any:
        if name not in SETTING_NAMES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.settings, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.router.settings = usable(self.settings.updated({name: value}))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self.settings).items())})"


def usable(settings: Settings) -> Settings:
    if (backend := BACKENDS.get(settings.backend)) and (reason := backend.why_missing()):
        raise BackendError(f"the {backend.name} back end cannot be used: {reason}")
    return settings
