"""The manual names what the code has, and its links lead somewhere."""

import re
from pathlib import Path

import diffusers
import pytest

import sparsevid
import sparsevid.text
from sparsevid.models.catalogue import MODELS
from sparsevid.recipes.recipe import DEFAULT_STRENGTH, GENERATION_NAMES
from sparsevid.settings import SETTING_NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.is_file()
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"](docs/{page.name}) |" not in text_of(PAGES[0])] == []


def test_the_changelog_has_this_version():
    assert f"\n## {sparsevid.__version__}\n" in text_of(PAGES[1])


def test_the_reference_has_every_public_name():
    modules = (sparsevid, sparsevid.masks, sparsevid.ops, sparsevid.text)
    public = {name for module in modules for name in module.__all__} - {"masks", "ops"}
    assert public - set(re.findall(r"^\| `(?:\w+\.)?(\w+)\(", text_of("api.md"), re.MULTILINE)) == set()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", [f"| `{name}` |" for name in SETTING_NAMES]),
        ("commands.md", [f"`--{name.replace('_', '-')}" for name in GENERATION_NAMES]),
        ("commands.md", [f"`{preset.stem}`" for preset in ROOT.glob("configs/*.yaml")]),
        ("recipes.md", [f"| `{name}[" for name in DEFAULT_STRENGTH]),
    ],
    ids=["settings", "flags", "presets", "caches"],
)
def test_a_page_has_them_all(page, names):
    assert names
    assert [name for name in names if name not in text_of(page)] == []


def test_the_models_that_lack_the_one_liner():
    section = text_of("models.md").partition("## The one-liner")[2].partition("\n## ")[0]
    present = {name: getattr(diffusers, name) for name in MODELS if hasattr(diffusers, name)}
    lacking = {name for name, model in present.items() if not hasattr(model, "set_attn_processor")}
    assert lacking == set(re.findall(r"`(\w+Model)`", section))
