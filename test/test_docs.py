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


def public_names(instance):
    """What this package gives the instance, and that a base from another library does not have."""
    bases = type(instance).__mro__
    foreign = [base for base in bases if not base.__module__.startswith("torch_storage_ext")]
    own = {*vars(instance), *(name for b in bases if b not in foreign for name in vars(b))}
    inherited = {"pack_hook", "unpack_hook", *(name for base in foreign for name in dir(base))}
    return {name for name in own - inherited if not name.startswith("_")}


def test_reference_has_every_public_name():
    from torch_storage_ext import testing
    from torch_storage_ext.integrations.transformers import MemoryBudgetCallback

    entries = (ROOT / "docs" / "api.md").read_text().split("\n- `")[1:]
    listed = {re.match(r"\w+", entry)[0]: set(re.findall(r"`\.(\w+)", entry)) for entry in entries}
    for found in pkgutil.walk_packages(torch_storage_ext.__path__, "torch_storage_ext."):
        if "._" not in found.name:
            assert set(getattr(importlib.import_module(found.name), "__all__", ())) <= listed.keys()
    assert set(torch_storage_ext.__all__) <= listed.keys()

    with torch_storage_ext.MemoryBudget() as budget:
        torch.ones(2, requires_grad=True).exp().sum().backward()
    for instance in (
        budget,
        budget.stats,
        budget.report(),
        torch_storage_ext.ActivationOffloader(),
        torch_storage_ext.StorageContext(),
        torch_storage_ext.WrapperTensor(torch.ones(2)),
        MemoryBudgetCallback(),
        testing.Finding(*"123456"),
        testing.Report(),
        testing.assert_no_storage_leak(),
    ):
        name = type(instance).__name__
        assert public_names(instance) <= listed[name], name
