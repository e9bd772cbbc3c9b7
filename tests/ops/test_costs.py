"""By default, no call runs sparse where the device's model of costs says that dense is faster."""

import copy

import pytest
import torch

import sparsevid
from sparsevid import Settings, SparseAttention, Video
from sparsevid.masks.layout import Layout
from sparsevid.ops.backends.cpu import CpuBackend
from sparsevid.ops.backends.cuda.triton import TritonBackend
from sparsevid.ops.costs import Cost, assumed_density, nvidia_cost
from sparsevid.runtime.calls import Call, Sample
from sparsevid.runtime.decision import Reason, decide
from sparsevid.runtime.router import Router
from tests.support.exact import clustered, randn
from tests.support.models import wan
from tests.support.toy import HALF


def test_the_model_by_hand():
    # All blocks take 4 · 10 · 1e5² · 100 / 4e14 = 0.1 s, and dense 0.05. Traffic takes 2 ms, and launches 3.
    cost = Cost(800, 1600, 400, 2, launches=300, launch_seconds=1e-5, passes=20)
    assert cost.paying_density(10, 1e5, 100, "") == pytest.approx(0.5 - 0.05 - 0.035)
    assert cost.paying_density(10, 1e5, 100, "sageattention.core.sageattn") == pytest.approx(0.25 - 0.05 - 0.035)
    assert cost.paying_density(10, 1e5, 100, "", chosen=True) == pytest.approx(0.5 - 0.015 - 0.02)
    assert [assumed_density(x) for x in (1e-9, 0.02, 0.02 * 2**0.5, 0.9)] == pytest.approx([1, 0.2, 0.15, 0.036])


@pytest.mark.parametrize(
    ("frames", "noise", "kernel", "settings", "expected"),
    [
        (21, 0.5, "", {}, None),
        (8, 0.5, "", {}, Reason.SHORT),
        (8, 0.5, "", {"min_tokens": 0}, None),
        (13, 0.5, "", {}, None),
        (13, 0.5, "sage", {}, Reason.SHORT),
        (13, 0.5, "", {"sparsity": 0.5}, Reason.SHORT),
        (21, 0.5, "sage", {"sparsity": 0.5}, Reason.SLOWER),
        (21, 1.0, "", {}, Reason.WARM_UP),
        (81, 1.0, "", {}, None),
    ],
)
def test_wan_on_an_h100(frames, noise, kernel, settings, expected, monkeypatch):
    backend, video = TritonBackend(), Video(frames, 30, 52)
    backend.cost = nvidia_cost(90, "triton")
    monkeypatch.setattr("sparsevid.runtime.decision.backend_for", lambda *_: backend)
    q = torch.empty(1, 12, video.tokens, 128, device="meta")
    call = Call(q, q, q, None, 0.1, 5, [Sample(Layout(video), noise)], dense_kernel=kernel)
    [(way, _)] = decide(Settings(**settings), call, 0.95)
    assert (way if isinstance(way, Reason) else None) == expected


@pytest.mark.parametrize(("kernel_tflops", "sparse_calls"), [(1, 1), (0.25, 0)])
def test_a_tolerance_that_needs_more_than_pays_runs_dense(kernel_tflops, sparse_calls, monkeypatch):
    backend = copy.copy(CpuBackend())
    backend.cost = Cost(1, 1, kernel_tflops, 1e9, launches=0)
    monkeypatch.setattr("sparsevid.runtime.decision.backend_for", lambda *_: backend)
    attention = SparseAttention()
    attention.begin(Video(16, 16, 16), 0)
    attention(*(randn(1, 2, 4096, 16) * factor for factor in (1.5, 1.5, 1)))
    assert attention.stats.sparse_calls == sparse_calls
    assert attention.stats.density > 0.3


def test_each_host_names_its_dense_kernel(monkeypatch):
    def sageattn(query, key, value, **_):
        return torch._C._nn.scaled_dot_product_attention(query, key, value)

    names, attend = [], Router.attend
    monkeypatch.setattr(
        Router, "attend", lambda self, call, *rest: names.append(call.dense_kernel) or attend(self, call, *rest)
    )
    attention, toy = SparseAttention(0, dense=sageattn), wan()
    attention.begin(Video(1, 8, 8), 0)
    attention(*clustered(64))
    sparsevid.enable(toy.model, **HALF)
    toy()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sageattn)
    toy()
    assert ["sage" in name for name in names] == [True, False, False, True, True]
