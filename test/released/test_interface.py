"""Programs written against the first release keep working. `interface.json` is what it offered."""

import json
from pathlib import Path

import pytest

from released import interface

RELEASED = json.loads((Path(__file__).parent / "files" / "interface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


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
            if kind == "POSITIONAL_OR_KEYWORD" and name != "self":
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
    old = interface.parameters(lambda a, b=1, *, c=2: None)
    assert bool(breaks(old, interface.parameters(new))) == is_break


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_name_is_exported_and_takes_the_same_arguments(name):
    now = interface.parameters(interface.exported()[name])
    assert not breaks(RELEASED["parameters"][name], now)


@pytest.fixture(scope="module")
def objects():
    return interface.exported() | interface.received()


@pytest.mark.parametrize("name", RELEASED["members"])
def test_methods_and_attributes_are_still_there(objects, name):
    for member, parameters in RELEASED["members"][name].items():
        value = getattr(objects[name], member)
        assert parameters is None or not breaks(parameters, interface.parameters(value)), member


@pytest.mark.parametrize("name", RELEASED["bases"])
def test_class_keeps_its_public_bases(objects, name):
    public = {base for base in RELEASED["bases"][name] if not base.startswith("torch._")}
    assert public <= set(interface.public_bases(objects[name]))


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_command_keeps_its_flags_and_requires_no_new_one(command):
    old, new = RELEASED["commands"][command], interface.commands()[command]
    assert {flag: new.get(flag) for flag in old} == old
    assert not [flag for flag in new.keys() - old.keys() if new[flag]["required"]]
