"""The process that makes a sweep's calls. It announces each call first, in case that kills it."""

import contextlib
import enum
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_storage_ext._torch import opinfo, process_groups
from torch_storage_ext.testing import _samples
from torch_storage_ext.testing._calls import (
    BOUNDARY_OPS,
    VARIANTS,
    Arguments,
    Call,
    boundary_ops,
    copies,
    has_variant,
)
from torch_storage_ext.testing._compare import compare
from torch_storage_ext.testing._compile import check_compile, warm_up
from torch_storage_ext.testing._gradient import check_gradient
from torch_storage_ext.testing._history import check_history
from torch_storage_ext.testing._isolation import ChildLost
from torch_storage_ext.testing._observe import observe
from torch_storage_ext.testing._outcome import Outcome, brief, judge, raises
from torch_storage_ext.testing._samples import Sample
from torch_storage_ext.testing._serialization import check_serialization
from torch_storage_ext.testing._subject import NothingToCompare, NotWrapped, Subject


class _Check(NamedTuple):
    run: Callable[[Call, Subject], Outcome]
    variants: tuple[str, ...]


# None is the comparison that every sweep makes.
_CHECKS: dict[str | None, _Check] = {
    None: _Check(compare, VARIANTS),
    "gradient": _Check(check_gradient, ("functional", "method", "inplace", "weight")),
    "compile": _Check(check_compile, ("functional", "method", "inplace", "out", "weight")),
    "serialization": _Check(check_serialization, ("functional", "inplace", "weight")),
}


@dataclass(frozen=True)
class Settings:
    subject: Subject
    ops: list[str] | None
    dtype: torch.dtype
    samples_per_op: int
    timeout_s: float
    checks: tuple[str, ...]
    device: str


class Job(NamedTuple):
    """One check of one variant of one op. After a crash, its remaining samples are skipped."""

    op: str
    full_name: str
    variant: str
    check: str | None


class Working(NamedTuple):
    """The worker is on the job with this index, and a crash now is not the class's fault."""

    job: int


class Calling(NamedTuple):
    """The worker is about to run the class's code."""

    sample: Sample
    text: str


class WrapRefused(NamedTuple):
    """`wrap` took none of the tensors of the call that was announced last."""

    error: str


class _Attempt(enum.Enum):
    """What became of one sample."""

    REFUSED_BY_TORCH = enum.auto()
    REFUSED_BY_WRAP = enum.auto()
    WRAPPED = enum.auto()


def jobs_of(info: Any, checks: tuple[str, ...]) -> list[Job]:
    if info.name in BOUNDARY_OPS:
        return [Job(info.name, info.name, "functional", "gradient")]
    return [
        Job(info.name, opinfo.full_name(info), variant, check)
        for check in (None, *checks)
        for variant in _CHECKS[check].variants
        if has_variant(info, variant)
    ]


# A result that is never written would otherwise be right or wrong by chance, because its memory
# has often just held the same result, from the same call on plain tensors.
@opinfo.junk_in_new_memory()
def run_check(check: str | None, call: Call, subject: Subject) -> Outcome:
    """Raises NothingToCompare, and nothing else."""
    try:
        run = check_history if call.info.name in BOUNDARY_OPS else _CHECKS[check].run
        return run(call, subject)
    except NothingToCompare:
        raise
    except Exception as error:  # It came from `unwrap`, or from a tensor's metadata.
        return judge(error, check or "error", "reading a tensor")


def _accepted_call(info: Any, variant: str, arguments: Arguments) -> Call | None:
    """None unless the call has a tensor to wrap, and works for plain tensors."""
    call = Call.of(info, variant, arguments)
    if call is None or not call.to_wrap() or raises(lambda: observe(call, copies(call.arguments))):
        return None
    return call


class _Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        infos = [*opinfo.database(), *boundary_ops()]
        self._infos = {opinfo.full_name(info): info for info in infos}
        self._loaded: tuple[str, list[Arguments]] = ("", [])

    def run(self, index: int, job: Job) -> Iterator[object]:
        yield Working(index)
        samples, limit = self._samples_of(job), self._settings.samples_per_op
        missing = 0
        for number in _samples.spread(len(samples), limit):
            attempt = yield from self._attempt(index, job, Sample(number))
            missing += attempt is _Attempt.REFUSED_BY_WRAP
        if missing:
            yield Calling(Sample(0), "wrap")  # The search for a shape calls it, and so may crash.
            shape = self._shape
            yield Working(index)
            for sample in _samples.substitutes(job.op, samples, limit, shape):
                attempt = yield from self._attempt(index, job, sample)
                missing -= attempt is _Attempt.WRAPPED
                if not missing:
                    break

    @functools.cached_property
    def _shape(self) -> _samples.Shape | None:
        settings = self._settings
        return _samples.find_shape(settings.subject.takes, settings.dtype, settings.device)

    def _samples_of(self, job: Job) -> list[Arguments]:
        if self._loaded[0] != job.full_name:
            samples = []
            with contextlib.suppress(Exception):  # Some samples need a library that torch lacks.
                info, settings = self._infos[job.full_name], self._settings
                samples = _samples.load_samples(info, settings.dtype, settings.device)
            self._loaded = job.full_name, samples
        return self._loaded[1]

    def _attempt(self, index: int, job: Job, sample: Sample) -> Generator[object, None, _Attempt]:
        arguments = sample.arguments(self._samples_of(job))
        call = _accepted_call(self._infos[job.full_name], job.variant, arguments)
        self._synchronize()
        if call is None:
            return _Attempt.REFUSED_BY_TORCH
        yield Calling(sample, str(call))
        message: Outcome | WrapRefused
        try:
            message = run_check(job.check, call, self._settings.subject)
        except NotWrapped as error:
            message = WrapRefused(brief(error.__cause__ or error))
        except NothingToCompare:
            message = Outcome(compared=False)
        self._synchronize()
        yield message
        yield Working(index)
        return _Attempt.WRAPPED if isinstance(message, Outcome) else _Attempt.REFUSED_BY_WRAP

    def _synchronize(self) -> None:
        """Ends this worker after a device error, which can make all its later calls fail."""
        if self._settings.device != "cpu":
            try:
                torch.accelerator.synchronize(self._settings.device)
            except RuntimeError as error:
                raise ChildLost(f"the device failed with {brief(error)}") from error


def work(settings: Settings, jobs: list[Job], start: int) -> Iterator[object]:
    """Runs the jobs from `start` on. Yields `Working`, `Calling`, and what came of each call."""
    process_groups.revive_after_fork()
    try:
        torch.empty(1, device=settings.device)
    except Exception as error:
        raise RuntimeError(
            f"the device {settings.device!r} is not available in the process that makes the calls. "
            "If a package adds it to torch, the module that defines `wrap` must import that "
            f"package. ({brief(error)})"
        ) from error
    if "compile" in settings.checks:
        warm_up()
    worker = _Worker(settings)
    for index, job in enumerate(jobs[start:], start):
        yield from worker.run(index, job)
