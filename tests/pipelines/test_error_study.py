"""A slice of pipelines/attention_error.py, on V-JEPA 2's real weights."""

import pytest

from pipelines.error_study import chart, methods, tables
from pipelines.error_study.layers import vjepa_layers
from sparsevid import Settings
from sparsevid.bench.vjepa import read_clip
from tests.support.clips import write_clip

pytestmark = pytest.mark.downloads


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """Layer 3 at 4096 tokens, and half of its heads."""
    path = tmp_path_factory.mktemp("footage") / "pan.mp4"
    write_clip(path, 32)
    pixels = read_clip(path)
    try:
        (layer,) = vjepa_layers(pixels, [3])
    except OSError as error:
        pytest.skip(f"V-JEPA 2 cannot be had: {error}")
    return [layer._make([*(x[:, ::2] for x in layer[:4]), *layer[4:]])]


def test_the_study(layers, tmp_path, monkeypatch):
    """One test, so that one worker loads the model."""
    ours_and_plain = {name: methods.rivals()[name] for name in (methods.DEFAULT, methods.PLAIN)}
    ours, plain = tables.errors(layers, ours_and_plain)
    devices = {name: methods.ours(**settings) for name, settings in methods.DEVICES.items()}
    cuda, int8, ascend, portable = tables.errors(layers, devices)
    for sparsity in ("0.5", "0.8", "0.9"):
        assert ours[sparsity] < plain[sparsity] / 3
        assert ours[sparsity] < cuda[sparsity] < ascend[sparsity] < plain[sparsity] / 1.5
        assert ours[sparsity] < portable[sparsity] < plain[sparsity] / 2
        assert 0 < abs(int8[sparsity] - cuda[sparsity]) < 0.01

    ours, plain = tables.frame_bias(layers, ours_and_plain)
    assert ours["signed error"] < 0.001
    assert ours["pulse"] < plain["pulse"] / 5

    at_0_8 = tables.measured_error(layers)[1]
    assert at_0_8["measured"] == pytest.approx(at_0_8["true error"], rel=0.4)
    assert at_0_8["density"] == pytest.approx(0.2, abs=1e-3)

    for row in tables.tolerances(layers, (0.05, 0.15)):
        assert 0.7 < row["mean error"] / row["tolerance"] < 1.4
    # portable's tail is rougher, and its trial must know that.
    assert tables.outcomes(layers, Settings(tolerance=0.05, backend="portable"))[0].mean() < 0.062

    assert all(0 < row["worst ratio"] < 1 for row in tables.worst_heads(layers))

    monkeypatch.setattr(chart, "SPARSITIES", (0.9,))
    chart.draw_chart(layers, ours_and_plain, "a slice", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
