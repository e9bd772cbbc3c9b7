import csv
from pathlib import Path

import pytest
import torch

from sparsevid.bench.text import activation_bytes
from sparsevid.ops.cpu import instruction_sets


@pytest.mark.parametrize(("suite", "rows"), [("attention", 2), ("model", 1), ("sweep", 8)])
def test_suite_writes_its_table(sparsevid_command, suite, rows):
    size = ("--tokens", 2048, "--dim", 16, "--sparsity", 0.5, "--rounds", 1, "--device", "cpu")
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
    assert {"cpu", "triton", "blitz", "torch_npu", "reference"} <= lines.keys()
    assert lines["cpu"][:2] == ["yes", "passed"]
    assert instruction_sets()[-1] in lines["cpu"]
