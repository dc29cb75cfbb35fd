"""Gives the extension's functions a signature and a docstring, as Python functions have."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch_storage_ext import _C

_Declaration = TypeVar("_Declaration", bound=Callable[..., Any])


def native(declaration: _Declaration) -> _Declaration:
    """Replaces a bodiless function by the extension's function of the same name.

    The declaration supplies the docstring, the signature and the module for pickling. Calls go
    straight to C++, with no Python frame between.
    """
    function = getattr(_C, declaration.__name__)
    function.__doc__ = declaration.__doc__
    function.__module__ = declaration.__module__
    function.__qualname__ = declaration.__qualname__
    function.__signature__ = inspect.signature(declaration)
    return cast(_Declaration, function)
