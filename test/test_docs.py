"""The manual's code runs, its links lead somewhere, and the docstrings' examples are right."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest
import torch

import torch_storage_ext
from support import ROOT, python_blocks, run_python

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)])
def test_code_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(page)))
    process = run_python(script, cwd=tmp_path, check=False)
    assert process.returncode == 0, process.stderr


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    prose = re.sub(r"```.*?```|`.*?`", "", path.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor


def test_docstring_examples_are_right():
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for found in pkgutil.walk_packages(torch_storage_ext.__path__, "torch_storage_ext."):
        if found.name.rpartition(".")[2].startswith("_C"):
            continue
        module = importlib.import_module(found.name)
        for test in doctest.DocTestFinder().find(module, extraglobs={"torch": torch}):
            runner.run(test)
    assert runner.tries > 30
    assert runner.failures == 0


def test_reference_is_what_the_docstrings_say():
    written = runpy.run_path(ROOT / "scripts" / "write_reference.py")["reference"]()
    assert written + "\n" == (ROOT / "docs" / "api.md").read_text(), "run `make format`"
