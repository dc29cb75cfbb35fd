"""Checks of aliasing and storage lifetime, for other projects' test suites."""

from importlib.util import find_spec

_NEEDED = ("cloudpickle", "expecttest", "tqdm")  # torch's OpInfo database imports expecttest.
if _missing := [name for name in _NEEDED if not find_spec(name)]:
    raise ModuleNotFoundError(
        f"torch_storage_ext.testing needs {', '.join(_missing)}. Install the packages of the "
        f"'testing' extra: pip install {' '.join(_NEEDED)}",
        name=_missing[0],
    )

from torch_storage_ext.testing._describe import describe_aliasing
from torch_storage_ext.testing._leaks import LeakGuard, assert_no_storage_leak
from torch_storage_ext.testing._report import Finding, Report
from torch_storage_ext.testing._sweep import check_subclass

__all__ = [
    "Finding",
    "LeakGuard",
    "Report",
    "assert_no_storage_leak",
    "check_subclass",
    "describe_aliasing",
]
