"""The examples in the manual and in the docstrings run."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import pytest

import gradfit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert not jax.config.jax_enable_x64


PUBLIC = {name: getattr(gradfit, name) for name in gradfit.__all__}
PUBLIC |= {f"plot.{name}": getattr(gradfit.plot, name) for name in gradfit.plot.__all__}
PUBLIC["sklearn.Regressor"] = gradfit.sklearn.Regressor


def test_every_public_function_has_an_example():
    assert [name for name, value in PUBLIC.items() if inspect.isfunction(value) and ">>>" not in value.__doc__] == []


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in inspect.getdoc(value)])
def test_a_docstring_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(vars(inspect.getmodule(PUBLIC[name])))
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_every_local_link_leads_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], page.name


def test_every_page_has_an_example():
    assert [page.name for page in PAGES if not blocks(page)] == []
