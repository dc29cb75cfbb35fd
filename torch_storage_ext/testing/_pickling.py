"""Pickles the user's functions and classes for a fresh interpreter."""

import functools
import io
import os
import sys
import sysconfig
import threading
from importlib.machinery import PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from torch_storage_ext._torch import pickling

_LOCK_FACTORIES = {type(make()): make for make in (threading.Lock, threading.RLock)}


def is_installed(path: str) -> bool:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return any(Path(path).is_relative_to(root) for root in roots)


@functools.cache
def is_importable(module: ModuleType) -> bool:
    """Whether a fresh interpreter with our `sys.path` would find this module under its name.

    It would not find `__main__`, or a test file that pytest loaded by its path.
    """
    file = vars(module).get("__file__")
    if module.__name__ == "__main__":
        return False
    if file is None or is_installed(file):
        return True
    search_path = sys.path
    for part in module.__name__.split("."):
        spec = PathFinder.find_spec(part, search_path)
        if spec is None:
            break
        search_path = list(spec.submodule_search_locations or ())
    if spec is not None:
        return spec.origin is not None and os.path.samefile(spec.origin, file)
    # An editable install is not on `sys.path`. It has a finder of its own.
    top = module.__name__.partition(".")[0]
    finders = [f for f in sys.meta_path if "editable" in repr(f).lower()]
    return any(finder.find_spec(top, None) for finder in finders)


class _Missing:
    """Stands for an object that cannot be pickled. The failing call seldom needs it."""

    def __init__(self, type_name: str) -> None:
        self._type_name = type_name

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a {self._type_name} could not be pickled, so it has no .{name} here")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores by value whatever a fresh interpreter cannot import."""

    def reducer_override(self, obj: Any) -> Any:
        if reduced := pickling.reduce(obj):
            return reduced
        module = sys.modules.get(getattr(obj, "__module__", None) or "")
        if module is not None and not is_importable(module):
            cloudpickle.register_pickle_by_value(module)
        if type(obj) in _LOCK_FACTORIES:
            return _LOCK_FACTORIES[type(obj)], ()
        reduced = super().reducer_override(obj)
        by_name = isinstance(obj, type | FunctionType)
        if reduced is NotImplemented and not by_name and type(obj) not in self.dispatch_table:
            try:
                obj.__reduce_ex__(self.proto)
            except TypeError:
                return _Missing, (type(obj).__name__,)
        return reduced


def dumps(obj: object) -> bytes:
    """Call this only in a child process, because it changes cloudpickle's global registry."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(obj)
    return buffer.getvalue()
