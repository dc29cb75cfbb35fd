"""Prints docs/api.md from the public names' signatures and docstrings. `make format` runs it."""

import importlib
import inspect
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
rest, with examples. `make format` writes this page."""


def call_form(name, thing):
    """The signature without types, whose text would depend on the versions of Python and torch."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return name
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def entry(name, thing, indent=""):
    summary = (inspect.getdoc(thing) or "").split("\n\n")[0]
    if not summary:
        raise SystemExit(f"{name} has no docstring")
    text = textwrap.fill(
        summary, 100, initial_indent=f"{indent}  ", subsequent_indent=f"{indent}  "
    )
    return f"{indent}- `{call_form(name, thing)}`\\\n{text}"


def own_members(cls):
    """The public methods and properties that this package defines and documents."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("torch_storage_ext"):
            members.update(vars(base))
    return {
        name: member
        for name, member in sorted(members.items())
        if not name.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, property))
        and member.__doc__
    }


def reference():
    parts = [INTRODUCTION]
    for module in map(importlib.import_module, MODULES):
        entries = []
        for name in module.__all__:
            thing = getattr(module, name)
            entries.append(entry(name, thing))
            if inspect.isclass(thing) and ".compat." not in module.__name__:
                entries += [
                    entry(f".{key}", value, "  ") for key, value in own_members(thing).items()
                ]
        parts += [f"## `{module.__name__}`", "\n".join(entries)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
