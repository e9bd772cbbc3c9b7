import pytest
import torch

from sparsevid.ops import registry


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def fresh_registry():
    """Back ends are chosen and checked once per process; this forgets those verdicts."""
    caches = (registry.choose_backend, registry.why_unusable)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
