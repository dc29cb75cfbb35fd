"""What came of one call, and what it means when the class raises."""

import dis
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_storage_ext.subclass import WrapperTensor

# torch's words for a `__torch_dispatch__` or a `__torch_function__` that returned NotImplemented.
_RETURNED_NOT_IMPLEMENTED = re.compile(r"Multiple dispatch failed|no implementation found for")
_SAYS_UNSUPPORTED = re.compile(r"support|implemented", re.IGNORECASE)


class Control(WrapperTensor):
    """A wrapper that is known to be correct, and so shows what torch does to every wrapper.

    It is a WrapperTensor because that raises where torch reads its data. A bare one would crash.
    """


class Difference(NamedTuple):
    kind: str
    cause: str  # Every op with this fault has the same words here, so that they can be grouped.
    detail: str
    trace: str = ""  # The traceback, if the fault is an exception.


@dataclass
class Outcome:
    """The result of one check of one call. It is both compared and refused if its parts differ."""

    compared: bool = True
    differences: list[Difference] = field(default_factory=list)
    before_dispatch: list[Difference] = field(default_factory=list)
    values_read: bool = True
    refusal: str | None = None
    lost: bool = False  # Whether the process crashed or hung.

    def merge(self, other: "Outcome") -> "Outcome":
        return Outcome(
            self.compared or other.compared,
            self.differences + other.differences,
            self.before_dispatch + other.before_dispatch,
            self.values_read and other.values_read,
            self.refusal or other.refusal,
        )


def brief(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"


def trace_of(error: BaseException) -> str:
    return "the class raised this:\n" + "".join(traceback.format_exception(error))


def raises(function: Callable[[], object]) -> bool:
    try:
        function()
    except Exception:
        return True
    return False


def _comes_from_a_raise_statement(error: BaseException) -> bool:
    """False for an error of the interpreter or of a C++ kernel. `assert` counts as `raise`."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS")


def is_refusal(error: BaseException) -> bool:
    """Whether the class meant to say that it does not support the call.

    The type alone does not tell. A kernel that the class calls with the wrong dtype raises
    NotImplementedError too, and adding None raises "unsupported operand".
    """
    if isinstance(error, TypeError) and _RETURNED_NOT_IMPLEMENTED.search(str(error)):
        return True
    if error.__cause__ is not None and is_refusal(error.__cause__):
        return True
    if isinstance(error, AttributeError) or not _comes_from_a_raise_statement(error):
        return False
    return isinstance(error, NotImplementedError) or bool(_SAYS_UNSUPPORTED.search(str(error)))


def _passed_through_dispatch(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "__torch_dispatch__" for frame, _ in frames)


def judge(
    error: Exception, kind: str, step: str, control: Callable[[], object] | None = None
) -> Outcome:
    """The outcome of a step that raised for the class, although it works for plain tensors.

    Args:
        kind: The kind of the finding, if it is one.
        step: The step's name in the finding, such as "backward".
        control: Takes the same step with a `Control`. torch refuses a few calls to every wrapper
            before it dispatches them, and no class can mend that.
    """
    if is_refusal(error) or (control and not _passed_through_dispatch(error) and raises(control)):
        return Outcome(compared=False, refusal=brief(error))
    cause, detail = f"{step} raises {type(error).__name__}", f"{step} raised {brief(error)}"
    return Outcome(differences=[Difference(kind, cause, detail, trace_of(error))])
