"""docs/recipes.md runs as it is written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
COMMANDS = re.findall(r"sparsevid ((?:generate|ablate) [^`\n]*)$", PAGE.replace("\\\n", ""), re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_gets_as_far_as_its_model(sparsevid_command, monkeypatch, command):
    def stop(*_):
        raise ValueError("the model would load now")

    Path("shots.csv").write_text(re.search(r"```csv\n(.*?)```", PAGE, re.DOTALL)[1])
    for image in ("dog.png", "beach.jpg"):
        Path(image).touch()
    monkeypatch.setattr("sparsevid.generation.pipeline_spec.find_spec", stop)
    monkeypatch.setattr("sparsevid.generation.speedups.check_launch", stop)
    assert "the model would load now" in sparsevid_command(*shlex.split(command)).err


def test_the_demo_from_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    runpy.run_path("example.py")
    assert re.search(r"work 0\.[23].*back end cpu", capsys.readouterr().out)
    assert Path("demo.mp4").stat().st_size > 1000
