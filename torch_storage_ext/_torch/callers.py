"""Who is calling, for the places where torch asks a subclass nothing that would tell it."""

import sys
from typing import Any

_OUR_PACKAGE = f"{__name__.partition('.')[0]}."


def outside_caller() -> tuple[str, str] | None:
    """The module and the name of the nearest Python function on the stack that is not ours."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_OUR_PACKAGE):
            return module, frame.f_code.co_name
        frame = frame.f_back
    return None
