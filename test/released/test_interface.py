"""A program that follows the manual of the release keeps working.

`files/manual/` has the code of its pages, and `files/reference.txt` the calls in its reference.
"""

import importlib
import inspect
import operator
from pathlib import Path

import pytest
import torch

import torch_storage_ext as tse
from support import run_code

FILES = Path(__file__).parent / "files"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def parameters(function):
    """Each as its name, its kind, and the repr of its default if it has one."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def breaks(old, new):
    """The ways in which a call that suited the `old` parameters may not suit the `new` ones."""
    found, matched = [], set()
    positional = [p for p in new if p[1] in POSITIONAL]
    for index, (name, kind, default) in enumerate(old):
        if kind in VARIADIC:
            candidates = [p for p in new if p[1] == kind]
        elif kind == "KEYWORD_ONLY":
            candidates = [p for p in new if p[0] == name and p[1] in (kind, POSITIONAL[1])]
        else:
            candidates = positional[index : index + 1]
            if kind == "POSITIONAL_OR_KEYWORD":
                candidates = [p for p in candidates if p[:2] == [name, kind]]
        if not candidates:
            found.append(f"{name} is gone or has moved")
            continue
        matched.add(candidates[0][0])
        if default not in (None, candidates[0][2]):
            found.append(f"{name} has another default")
    required = [name for name, kind, default in new if default is None and kind not in VARIADIC]
    return found + [f"{name} is new and required" for name in required if name not in matched]


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda x, b=1, *, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=2, e: None, True),
    ],
)
def test_additions_are_told_apart_from_breaks(new, is_break):
    old = parameters(lambda a, b=1, *, c=2: None)
    assert bool(breaks(old, parameters(new))) == is_break


def reference():
    """Each listed name as its module, its path in that module, and its arguments if it has any."""
    for line in (FILES / "reference.txt").read_text().splitlines():
        name, _, arguments = line.removesuffix(")").partition("(")
        if name.startswith("torch_storage_ext"):
            module = name
            continue
        if not name.startswith("."):
            owner, name = name, ""
        yield pytest.param(
            module, owner + name, arguments if "(" in line else None, id=owner + name
        )


# Users are handed instances of these, and the manual shows no call that makes one.
RESULTS = {"Finding", "OffloadStats", "Report", "StepReport"}


@pytest.mark.parametrize(("module", "path", "arguments"), list(reference()))
def test_each_name_in_the_reference_takes_the_same_arguments(module, path, arguments):
    thing = operator.attrgetter(path)(importlib.import_module(module))
    if arguments is not None and path not in RESULTS:
        old = parameters(eval(f"lambda {arguments}: None", {"torch": torch}))
        assert not breaks(old, parameters(thing))


def test_the_attributes_that_the_manual_names_in_its_prose_are_there():
    from torch_storage_ext import testing
    from torch_storage_ext.compat import trl

    stats = "bytes_kept bytes_offloaded bytes_recomputed bytes_restored bytes_to_disk stall_seconds"
    for owner, names in [
        (tse.ActivationOffloader().stats, stats),
        (tse.MemoryBudget().stats, stats),
        (tse.WrapperTensor, "implements inner_names metadata_names"),
        (trl.OffloadActivations, "update_model_params"),
        (testing.Finding(*"123456"), "op variant kind cause detail repro"),
        (
            testing.Report(),
            "findings checked differing calls declined before_dispatch skipped values_unread",
        ),
    ]:
        operator.attrgetter(*names.split())(owner)


PAGES = sorted(path.name.partition(".")[0] for path in (FILES / "manual").iterdir())
PAGES_WITH_TRANSFORMERS = ["long-context", "report", "trainers"]


@pytest.mark.parametrize(
    ("pages", "slow_import"),
    [
        ([page for page in PAGES if page not in PAGES_WITH_TRANSFORMERS], "torch._dynamo"),
        (PAGES_WITH_TRANSFORMERS, "transformers.models.llama.modeling_llama"),
    ],
    ids=["torch alone", "transformers"],
)
def test_the_code_of_each_page_runs(pages, slow_import, tmp_path):
    # Each page has a process of its own. They are forked, so that they share the slow imports.
    run_code(
        f"""
        import functools, multiprocessing, runpy
        import torch_storage_ext, {slow_import}

        for page in {pages!r}:
            script = f"{FILES}/manual/{{page}}.py.txt"
            run = functools.partial(runpy.run_path, script, run_name="__main__")
            process = multiprocessing.get_context("fork").Process(target=run)
            process.start()
            process.join()
            assert process.exitcode == 0, page
        """,
        cwd=tmp_path,
    )
