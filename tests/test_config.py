import pytest

from sparsevid import BlitzProcessor, Settings
from sparsevid.generation.prompts import read_prompts
from sparsevid.recipes.config import PRESETS, read_config

CLEAN = "sparsity: 0.8\nblock_shape: [128, 512]\ntail: 0\nnegative_prompt: 'no'\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"---\nSparsity: 8e-1  # fast\nBlock-Shape: 128X512\nTAIL: Off\nnegative_prompt: no\nseed:\n",
    ],
)
def test_a_config_as_people_save_it(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    assert read_config(tmp_path / "c.yaml") == {
        "sparsity": 0.8,
        "block_shape": (128, 512),
        "tail": 0,
        "negative_prompt": "no",
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("sparsity: 0.5\nsparsity: 0.8", "given twice, on line 2"),
        ("sparsity: 0,8", "must be a number, not '0,8'"),
        ("sparsity: [0.5, 0.8]", "takes one value"),
        ("sparsity: 0.5\ntolerance: 0.05", "not both"),
        ("tolerance: 5%", "must be a number"),
        ("sparsity = 0.8", "key: value"),
        ("stepz: 3", "did you mean 'steps'"),
        ("sparsity: [", "line 1"),
    ],
)
def test_a_bad_config_is_named(tmp_path, content, cause):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(ValueError, match=f"c.yaml: .*{cause}"):
        read_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("preset", [path.stem for path in PRESETS.glob("*.yaml")])
def test_presets_load(preset):
    assert BlitzProcessor.from_config(preset).settings == Settings(0.8 if preset.endswith("-fast") else 0.5)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_prompts_in_another_encoding_are_refused(tmp_path, encoding):
    (tmp_path / "p.txt").write_text("café at night", encoding=encoding)
    with pytest.raises(ValueError, match="not UTF-8"):
        read_prompts(tmp_path / "p.txt")


def test_a_later_sparsity_or_tolerance_replaces_either(tmp_path):
    (tmp_path / "c.yaml").write_text("Tolerance: 5e-2")
    assert BlitzProcessor.from_config(tmp_path / "c.yaml").settings == Settings(tolerance=0.05)
    assert BlitzProcessor.from_config(tmp_path / "c.yaml", sparsity=0.8).settings == Settings(0.8)
    assert BlitzProcessor.from_config("wan", tolerance=0.1).settings == Settings(tolerance=0.1)
