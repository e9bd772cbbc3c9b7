import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch

from sparsevid.ops import registry
from sparsevid.ops.varlen import api as varlen
from tests.support import ascend as stand_ins
from tests.support import transforms as torchvision_stand_in


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _cosmos_resize(monkeypatch):
    """Cosmos calls one function of torchvision, which has no build for torch's CPU wheel on PyPI."""
    if importlib.util.find_spec("diffusers") and not importlib.util.find_spec("torchvision"):
        cosmos = importlib.import_module("diffusers.models.transformers.transformer_cosmos")
        monkeypatch.setattr(cosmos, "transforms", torchvision_stand_in, raising=False)


@pytest.fixture
def fresh_registry():
    """Back ends are chosen and checked once per process; this forgets those verdicts."""
    caches = (registry.choose_backend, varlen._self_check)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def ascend(monkeypatch, fresh_registry):
    """Stand-ins for the Ascend modules. Returns torch_bsa's, whose kernel a test may replace."""
    torch_bsa = SimpleNamespace(blitz_sparse_attention=stand_ins.blitz_sparse_attention)
    monkeypatch.setitem(sys.modules, "torch_bsa", torch_bsa)
    monkeypatch.setitem(sys.modules, "torch_npu", stand_ins.torch_npu)
    return torch_bsa
