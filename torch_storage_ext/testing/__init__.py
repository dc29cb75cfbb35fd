"""Checks of aliasing and storage lifetime, for other projects' test suites.

The private modules behind `check_subclass` use these words:

- A *sweep* is one run of the checker, and its *subject* is the class under test.
- A *sample* is one set of arguments from torch's OpInfo database. A *call* is a sample in one
  *variant*, such as in-place or with `out=`.
- The *twins* of a call are its arguments as plain tensors and as instances of the class.
- A *reading* is a plain tensor that may hold the values of an instance.
- A *difference* is a fault in one call. The first of each kind in an op's variant is a *finding*.
"""

from importlib.util import find_spec

# torch's OpInfo database imports expecttest.
if _missing := [name for name in ("cloudpickle", "expecttest", "tqdm") if not find_spec(name)]:
    raise ModuleNotFoundError(
        f"torch_storage_ext.testing needs {', '.join(_missing)}. Install what is missing of the "
        f"'testing' extra: pip install {' '.join(_missing)}",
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
