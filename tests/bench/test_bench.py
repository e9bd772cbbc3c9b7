import csv
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sparsevid.bench.baselines import installed_dense_kernels, sol_attn
from sparsevid.bench.text import activation_bytes
from sparsevid.ops.backends import portable
from sparsevid.ops.backends.cpu import instruction_sets
from tests.support.exact import randn


@pytest.mark.parametrize(("suite", "rows"), [("attention", 2), ("stages", 15), ("model", 1), ("sweep", 8)])
def test_suite_writes_its_table(sparsevid_command, suite, rows):
    size = ("--tokens", 4096 if suite == "model" else 2048, "--dim=16", "--sparsity=0.5", "--rounds=1", "--device=cpu")
    assert "speed-up" in sparsevid_command("bench", suite, *size, "--csv", "b.csv").out
    assert len(Path("b.csv").read_text().splitlines()) >= 1 + rows


def test_kernel_figures_agree_with_each_other(sparsevid_command, monkeypatch):
    monkeypatch.setattr("sparsevid.bench.baselines.GEMM_SIZE", {"cpu": 64})
    sparsevid_command("bench", "--tokens", 512, "--sparsity", 0.5, "--no-flex", "--device", "cpu", "--csv", "b.csv")
    rows = {row["kernel"]: row for row in csv.DictReader(Path("b.csv").read_text().splitlines())}
    dense, ours = (
        {name: float(rows[kernel][name]) for name in ("ms", "GFLOP/s", "speed-up")}
        for kernel in ("dense SDPA", "sparsevid cpu")
    )
    assert ours["speed-up"] == pytest.approx(dense["ms"] / ours["ms"])
    assert ours["GFLOP/s"] * ours["ms"] == pytest.approx(4 * 2 * 512**2 * 128 / 2 / 1e6)
    assert "already exists" in sparsevid_command("bench", "--csv", "b.csv").err


def test_activation_bytes():
    assert activation_bytes(lambda: [torch.ones(2**18).sum() for _ in range(3)], torch.device("cpu")) == pytest.approx(
        2**20, rel=0.01
    )


def test_info_lists_every_back_end(sparsevid_command):
    lines = {line.split()[0]: line.split()[1:] for line in sparsevid_command("info").out.splitlines() if line}
    assert {"cpu", "cudnn", "triton", "blitz", "torch_npu", "reference"} <= lines.keys()
    assert lines["cpu"][:2] == ["yes", "passed"]
    assert instruction_sets()[-1] in lines["cpu"]


def test_installed_rivals_get_their_own_layouts(monkeypatch):
    def tokens_first(q, k, v, topk_ratio=None):
        return topk_ratio or scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    def sageattn(q, k, v, tensor_layout):
        return {"HND": scaled_dot_product_attention}[tensor_layout](q, k, v).transpose(1, 2)

    modules = {
        "sageattention": SimpleNamespace(sageattn=sageattn),
        "flash_attn_interface": SimpleNamespace(flash_attn_func=tokens_first),
        "flash_attn.cute": SimpleNamespace(flash_attn_func=lambda *_: 1 / 0),
        "comfy_kitchen": SimpleNamespace(sol_attn=tokens_first, sol_attn_is_available=lambda device, dim: dim == 8),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    q, k, v = randn(3, 1, 2, 5, 8)
    kernels = installed_dense_kernels(q, k, v)
    assert list(kernels) == ["dense SageAttention", "dense FlashAttention-3"]
    for work in kernels.values():
        torch.testing.assert_close(work(), scaled_dot_product_attention(q, k, v).transpose(1, 2))
    assert sol_attn(q, k, v, (0.75,))["Sol-Attn", 0.75]() == 0.25
    assert sol_attn(*randn(3, 1, 2, 5, 4), (0.75,)) == {}


def test_the_portable_kernel_is_timed_without_the_second_pass_that_a_call_skips(sparsevid_command, monkeypatch):
    passes = []
    monkeypatch.setattr(portable, "_lse", lambda *given, lse=portable._lse: passes.append(given[1]) or lse(*given))
    size = ("--tokens", 2048, "--dim=16", "--sparsity=0.5", "--rounds=1", "--device=cpu", "--backend=portable")
    assert "speed-up" in sparsevid_command("bench", "attention", *size).out
    passes.clear()  # of the self-check, which runs once
    sparsevid_command("bench", "attention", *size)
    assert len(passes) == 0
