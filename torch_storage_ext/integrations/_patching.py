"""Changes to others' objects that last while any block needs them, on any thread."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

_T = TypeVar("_T")


@dataclass
class _Change:
    users: int = 0
    undo: ExitStack = field(default_factory=ExitStack)


_lock = threading.RLock()
_changes: dict[Hashable, _Change] = {}


@contextlib.contextmanager
def shared(change: Callable[[_T], AbstractContextManager[object]], target: _T) -> Iterator[None]:
    """The first block to come enters `change(target)`, and the last to go leaves it."""
    key = change, id(target)
    with _lock:
        made = _changes.get(key) or _Change()
        if not made.users:
            made.undo.enter_context(change(target))
        _changes[key] = made
        made.users += 1
    try:
        yield
    finally:
        with _lock:
            made.users -= 1
            if not made.users:
                _changes.pop(key).undo.close()


def replace(owner: Any, name: str, value: object) -> Callable[[], None]:
    """Sets an attribute, and returns the function that undoes it."""
    had_its_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)

    def undo() -> None:
        if vars(owner).get(name) is not value:
            return  # Other code has wrapped ours, and must keep working.
        if had_its_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)

    return undo


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    undo = replace(owner, name, value)
    try:
        yield
    finally:
        undo()
