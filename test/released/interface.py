"""Describes the public interface of whichever release is imported, as plain data."""

import argparse
import importlib
import inspect
from unittest import mock

import torch_storage_ext as tse
from torch_storage_ext import testing
from torch_storage_ext.__main__ import main
from torch_storage_ext.compat import torchtune, trl

MODULES = [
    f"torch_storage_ext{name}" for name in ("", ".testing", ".compat.torchtune", ".compat.trl")
]
SPECIAL_METHODS = {"__enter__", "__exit__", "__tensor_flatten__", "__tensor_unflatten__"}


def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def received():
    """Objects that users are handed. Their classes had no public name, or not every attribute."""
    patch = tse.patch_torch()
    patch.undo()
    return {
        "ActivationOffloader()": tse.ActivationOffloader(),
        "ActivationOffloader().stats": tse.ActivationOffloader().stats,
        "Finding()": testing.Finding("op", "variant", "kind", "cause", "detail", "repro"),
        "Report()": testing.Report(),
        "assert_no_storage_leak()": testing.assert_no_storage_leak(),
        "patch_torch()": patch,
        "torchtune.OffloadActivations()": torchtune.OffloadActivations(),
        "trl.OffloadActivations()": trl.OffloadActivations(),
    }


def parameters(function):
    """Each as its name, its kind, and the repr of its default if it has one."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def full_name(cls):
    return f"{cls.__module__}.{cls.__qualname__}"


def is_ours(cls):
    return cls.__module__.startswith("torch_storage_ext")


def public_bases(cls):
    """The exported classes and the classes of torch that `isinstance` accepts an instance for."""
    ours = [n for n, base in exported().items() if isinstance(base, type) and issubclass(cls, base)]
    return ours + [
        full_name(base) for base in cls.__mro__ if base.__module__.split(".")[0] == "torch"
    ]


def members(obj):
    """The parameters of each public method, and None for each other attribute."""
    cls = obj if isinstance(obj, type) else type(obj)
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    names |= set(getattr(obj, "__dict__", ()))
    described = dict.fromkeys(sorted(names & SPECIAL_METHODS))
    for name in sorted(name for name in names if not name.startswith("_")):
        value = getattr(obj, name)
        # An instance's own attributes are data, even where they can be called.
        is_method = inspect.isroutine(value) and hasattr(cls, name)
        described[name] = parameters(value) if is_method else None
    return described


def commands():
    """The arguments of each command, by flag or by position."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        main()
    (parser,) = parse.call_args.args
    (subparsers,) = [action for action in parser._actions if action.choices]
    return {
        name: {
            flag: {"nargs": action.nargs, "default": action.default, "required": action.required}
            for action in command._actions
            for flag in action.option_strings or [action.metavar]
        }
        for name, command in subparsers.choices.items()
    }


def describe():
    classes = {name: obj for name, obj in exported().items() if isinstance(obj, type)}
    return {
        "parameters": {name: parameters(obj) for name, obj in exported().items()},
        "members": {name: members(obj) for name, obj in (classes | received()).items()},
        "bases": {name: public_bases(cls) for name, cls in classes.items()},
        "commands": commands(),
    }
