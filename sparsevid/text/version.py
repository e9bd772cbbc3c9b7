"""The transformers releases that this package works with."""

import transformers

# The first whose models call their cache `cache`.
OLDEST = (5, 24)


def is_recent() -> bool:
    return tuple(map(int, transformers.__version__.split(".")[:2])) >= OLDEST


def require_recent(feature: str) -> None:
    if not is_recent():
        major, minor = OLDEST
        raise ImportError(f"{feature} needs transformers {major}.{minor} or later, not {transformers.__version__}")
