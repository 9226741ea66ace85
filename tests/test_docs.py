import inspect
import re
from pathlib import Path

import nbformat
import pytest

import qjax
from docs import update_targets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def prose(path):
    if path.suffix == ".ipynb":
        cells = nbformat.read(path, 4).cells
        return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return FENCED.sub("", path.read_text("utf-8"))


def anchors(path):
    """The fragments that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def program(path):
    """A page's Python blocks, each on its own lines so that a traceback points into the page."""
    text, source = path.read_text("utf-8"), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(program, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(program(page), page, "exec"), {"__name__": "__main__"})


def test_links_resolve():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb")):
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
            name, _, fragment = link.partition("#")
            file = page.parent / name if name else page
            if not file.exists() or (fragment and fragment not in anchors(file)):
                broken.append(f"{page.name}: {link}")
    assert not broken


@pytest.mark.parametrize("module", [qjax, qjax.ops, qjax.layers], ids=lambda each: each.__name__)
def test_public_names_have_examples(module):
    def is_documented(value):
        is_error = isinstance(value, type) and issubclass(value, Exception)
        return value.__doc__ and (">>>" in value.__doc__ or is_error or inspect.ismodule(value))

    assert not [name for name in module.__all__ if not is_documented(getattr(module, name))]


def test_generated_tables_are_current():
    page = update_targets.PAGE.read_text("utf-8")
    assert update_targets.MARKED.findall(page) == list(update_targets.TABLES)
    assert page == update_targets.updated(page), "run python docs/update_targets.py"
