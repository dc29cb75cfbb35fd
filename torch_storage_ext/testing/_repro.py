"""Writes the script that repeats a finding in a fresh interpreter, and holds the code it calls.

Users keep these scripts, so the names that they use must stay: `replay`, `unpickle`, and
`_Missing`, which the pickles of the first release look for here.
"""

import base64
import faulthandler
import functools
import os
import pickle
import sys
import textwrap
import zlib
from typing import Any

import torch

from torch_storage_ext.testing._calls import Call, find_op
from torch_storage_ext.testing._contents import Convert
from torch_storage_ext.testing._pickling import _Missing, dumps, is_importable, is_installed
from torch_storage_ext.testing._report import CHECKS
from torch_storage_ext.testing._samples import Sample, Shape, load_samples
from torch_storage_ext.testing._subject import Subject
from torch_storage_ext.testing._worker import Job, Settings, run_check

__all__ = ["ReproWriter", "_Missing", "replay", "unpickle"]


def _binding(name: str, function: Convert | None) -> str:
    """Python source that binds `name` to `function`."""
    if function is None:
        return f"{name} = None"
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    own_name = getattr(function, "__name__", "")
    if module and getattr(module, own_name, None) is function and is_importable(module):
        return f"from {module.__name__} import {own_name} as {name}"
    try:
        pickled = dumps(function)
    except Exception as error:
        reason = f"Define `{name}` here. It could not be stored in this script: {error}"
        return f"raise NotImplementedError({reason!r})"
    text = base64.b64encode(zlib.compress(pickled)).decode()
    lines = "".join(f'    "{line}"\n' for line in textwrap.wrap(text, 92))
    return f"# It cannot be imported, so this is a pickled copy.\n{name} = unpickle(\n{lines})"


class ReproWriter:
    """Writes repro scripts. It calls `_pickling.dumps`, so use it only in a child process."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @functools.cached_property
    def _prelude(self) -> str:
        folders = dict.fromkeys(
            folder
            for folder in map(os.path.abspath, sys.path)
            if os.path.exists(folder) and not is_installed(folder)
        )
        return "\n".join(
            [
                "import sys\n",
                f"sys.path[:0] = {list(folders)!r}\n",
                "import torch",
                f"from {__name__} import replay, unpickle\n",
                _binding("wrap", self._settings.subject.wrap),
                _binding("unwrap", self._settings.subject.unwrap),
            ]
        )

    def write(self, job: Job, sample: Sample, kind: str, detail: str, *, lost: bool) -> str:
        """`lost` says that the call crashed or hung."""
        settings = self._settings
        options = {
            "sample": sample.number,
            "dtype": settings.dtype,
            "shape": sample.shape,
            "device": None if settings.device == "cpu" else settings.device,
            "tolerance": settings.subject.tolerance,
            "timeout_s": settings.timeout_s if lost else None,
        }
        keywords = ", ".join(f"{k}={value!r}" for k, value in options.items() if value is not None)
        heading = textwrap.fill(
            f"{kind}: {detail}", 100, initial_indent="# ", subsequent_indent="# "
        )
        return (
            f"{heading}\n{self._prelude}\n\n"
            f"replay(wrap, unwrap, {job.full_name!r}, {job.variant!r}, {kind!r}, {keywords})\n"
        )


def unpickle(text: str) -> Any:
    return pickle.loads(zlib.decompress(base64.b64decode(text)))


def replay(
    wrap: Convert,
    unwrap: Convert | None,
    op: str,
    variant: str,
    kind: str,
    *,
    sample: int,
    dtype: torch.dtype,
    timeout_s: float | None = None,
    shape: Shape | None = None,
    device: str = "cpu",
    tolerance: float | None = None,
) -> None:
    """Makes one call of a sweep in this process, where a debugger can follow it.

    Raises:
        AssertionError: The call still shows a fault of this kind.
    """
    info = find_op(op)
    call = Call.of(
        info, variant, Sample(sample, shape).arguments(load_samples(info, dtype, device))
    )
    if call is None:
        raise RuntimeError(f"torch {torch.__version__} has no {variant} variant of {op}")
    if timeout_s is not None:
        faulthandler.enable()
        faulthandler.dump_traceback_later(timeout_s, exit=True)
    try:
        check = kind if kind in CHECKS else None
        outcome = run_check(check, call, Subject(wrap, unwrap, tolerance))
    finally:
        if timeout_s is not None:
            faulthandler.cancel_dump_traceback_later()
    for difference in outcome.differences + outcome.before_dispatch:
        # A call that now raises has not been mended, whatever its fault was before.
        if difference.kind in (kind, "error"):
            failure = AssertionError(f"{difference.kind}: {call}: {difference.detail}")
            failure.__cause__ = RuntimeError(difference.trace) if difference.trace else None
            raise failure
    if outcome.refusal and not outcome.compared:
        print(f"{call}: refused with {outcome.refusal}")
    else:
        print(f"{call}: no {kind} fault")
