"""Lets the suite run all that it can on a machine that lacks a package or the network.

A test that needs what is missing is skipped, and says what that was. In CI every skip is a failure.
"""

import builtins
import contextlib
import importlib.util
import re
from pathlib import Path
from unittest import mock

import pytest

# What the suite uses beyond the packages that `make device-check` may take for granted.
OPTIONAL = [
    "bitsandbytes",
    "cloudpickle",
    "datasets",
    "diffusers",
    "expecttest",
    "lightning",
    "matplotlib",
    "torchao",
    "trl",
]
MISSING = [name for name in OPTIONAL if importlib.util.find_spec(name) is None]

_TESTS = Path(__file__).parent


class _Missing:
    """Stands for a missing module, or for anything in it. Calling it skips the test."""

    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # pytest inspects a module's globals.
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        pytest.skip(f"{self._package} is not installed", allow_module_level=True)


def deferring_missing_imports():
    """A block in which a test file can import what is missing, and so keep its other tests.

    Only the suite's own files get a stand-in. Libraries must still see that the package is missing.
    """
    if not MISSING:
        return contextlib.nullcontext()
    real_import = builtins.__import__

    def import_or_stand_in(name, globals=None, locals=None, fromlist=(), level=0):
        try:
            return real_import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            importer = Path((globals or {}).get("__file__") or "")
            # `import a.b` binds `a`. If `a` itself is installed, a stand-in must not replace it.
            binds_only_missing = fromlist or name.partition(".")[0] in MISSING
            if error.name in MISSING and binds_only_missing and importer.is_relative_to(_TESTS):
                return _Missing(error.name)
            raise

    return mock.patch.object(builtins, "__import__", import_or_stand_in)


def skip_if_one_was_missing(report):
    """Turns a failure into a skip if a missing package or model caused it.

    It reads the failure's text, because the error may have been raised in a subprocess.
    """
    if report.failed and (reason := _what_was_missing(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.fspath, None, f"Skipped: {reason}")
    return report


def _what_was_missing(failure):
    for package in MISSING:
        if re.search(rf"ModuleNotFoundError: .*\b{package}\b", failure):
            return f"{package} is not installed"
    if re.search(r"OSError: We couldn't connect to|LocalEntryNotFoundError: ", failure):
        return "a model is not in the cache, and cannot be downloaded"
    return None
