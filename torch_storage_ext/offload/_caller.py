"""Points warnings at the user's own code."""

import functools
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any


@functools.cache
def _libraries() -> tuple[str, ...]:
    return (
        "<frozen ",
        f"{Path(__file__).parents[1]}/",
        *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    )


class Caller:
    """The line of the user's program that last opened a block, or called a library that did.

    The engine warns later, often on a thread of autograd's, whose stack has none of that program.
    """

    def __init__(self) -> None:
        self.line = __file__, 1
        self._module = __name__
        _libraries()  # Before any step: sysconfig never recovers from a Ctrl-C in its first call.

    def note(self) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_libraries()):
            frame = frame.f_back
        self.line = frame.f_code.co_filename, frame.f_lineno or 1
        self._module = frame.f_globals.get("__name__", "")

    def warn(self, message: str) -> None:
        warnings.warn_explicit(message, RuntimeWarning, *self.line, self._module)
