"""Prints docs/api.md from the public names' signatures and docstrings. `make format` runs it."""

import importlib
import inspect
import re
import textwrap

MODULES = [
    "torch_storage_ext",
    "torch_storage_ext.integrations.transformers",
    "torch_storage_ext.integrations.lightning",
    "torch_storage_ext.compat.torchtune",
    "torch_storage_ext.compat.trl",
    "torch_storage_ext.testing",
]
INTRODUCTION = """\
# Reference

These are the public names, with the first paragraph of each one's docstring. `help()` shows the
rest, with examples and the meaning of each attribute. `make format` writes this page."""


def call_form(name, thing):
    """The signature without types, whose text would depend on the versions of Python and torch."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return name
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def filled(text, indent):
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent)


def entry(name, thing, indent=""):
    summary = (inspect.getdoc(thing) or "").split("\n\n")[0]
    if not summary:
        raise SystemExit(f"{name} has no docstring")
    return f"{indent}- `{call_form(name, thing)}`\\\n{filled(summary, indent + '  ')}"


def own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("torch_storage_ext")]


def members(cls):
    """The public methods and properties, except those that another library's base class has."""
    foreign = [base for base in cls.__mro__ if base not in own_bases(cls)]
    names = {name for base in own_bases(cls) for name in vars(base) if not name.startswith("_")}
    found = {name: getattr(cls, name) for name in sorted(names)}
    return {
        name: member
        for name, member in found.items()
        if inspect.isroutine(member) or isinstance(member, property)
        if not any(hasattr(base, name) for base in foreign)
    }


def attributes(cls):
    """The public names that the class annotates, or that its code assigns to on an instance."""
    names = []
    for base in reversed(own_bases(cls)):
        names += inspect.get_annotations(base)
        for targets in re.findall(
            r"^ +(self\.[\w., ]+?)(?::.*)? = ", inspect.getsource(base), re.M
        ):
            names += re.findall(r"self\.(\w+)", targets)
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def class_entries(cls, described):
    """A member that `described` holds already, because another class has it too, is only named."""
    entries, repeated = [], []
    for name, member in members(cls).items():
        if member in described:
            repeated.append(call_form(f".{name}", member))
        else:
            entries.append(entry(f".{name}", member, "  "))
            described.add(member)
    # The attributes of a replacement for another library's class are that library's interface.
    data = [] if ".compat." in cls.__module__ else [f".{name}" for name in attributes(cls)]
    for label, names in (("As above", repeated), ("Attributes", data)):
        if names:
            text = filled(f"{label}: " + ", ".join(f"`{name}`" for name in names), "    ")
            entries.append(f"  - {text.lstrip()}")
    return entries


def reference():
    parts, described = [INTRODUCTION], set()
    for module in map(importlib.import_module, MODULES):
        entries = []
        for name in module.__all__:
            thing = getattr(module, name)
            entries.append(entry(name, thing))
            if inspect.isclass(thing):
                entries += class_entries(thing, described)
        parts += [f"## `{module.__name__}`", "\n".join(entries)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
