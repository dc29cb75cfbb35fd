"""`check_subclass`, and the processes that it runs in.

The caller forks a supervisor, which loads the OpInfo database and so keeps that import's side
effects from the caller. The supervisor starts a worker to make the calls, and a new one whenever
a worker is lost.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from numbers import Integral, Real
from typing import NamedTuple

import torch
from tqdm import tqdm

from torch_storage_ext.testing._calls import boundary_ops, select_ops
from torch_storage_ext.testing._compile import warm_up
from torch_storage_ext.testing._contents import Convert
from torch_storage_ext.testing._isolation import ChildLost, hide_accelerators, in_child
from torch_storage_ext.testing._outcome import Difference, Outcome, raises
from torch_storage_ext.testing._report import CHECKS, Finding, Report
from torch_storage_ext.testing._repro import ReproWriter
from torch_storage_ext.testing._subject import Subject
from torch_storage_ext.testing._worker import (
    Calling,
    Job,
    Settings,
    Working,
    WrapRefused,
    jobs_of,
    work,
)


class Sweep(NamedTuple):
    report: Report
    emptiness: str | None  # Why the sweep, or one of its checks, compared nothing.

    def require_comparisons(self) -> None:
        """A run that has found no fault passes only if each of its checks has compared a call."""
        if self.emptiness:
            raise RuntimeError(self.emptiness)


class _Tally:
    """Folds the outcomes of calls into a report."""

    def __init__(self, settings: Settings) -> None:
        self._report = Report()
        self._settings = settings
        self._repros = ReproWriter(settings)
        self._wrap_error: str | None = None

    def add(self, job: Job, call: Calling, outcome: Outcome) -> None:
        report, key = self._report, (job.op, job.check or job.variant)
        if outcome.compared or outcome.refusal:
            report.calls[key] = report.calls.get(key, 0) + outcome.compared
        if outcome.refusal:
            report.declined.setdefault(key, outcome.refusal)
        if outcome.compared and job.check is None:
            report.checked += 1
            report.differing += bool(outcome.differences)
            report.values_unread += not outcome.values_read
        self._file(report.findings, job, call, outcome.differences, outcome.lost)
        self._file(report.before_dispatch, job, call, outcome.before_dispatch, False)

    def add_wrap_error(self, job: Job, error: str) -> None:
        self._wrap_error = self._wrap_error or error
        # Record the variant as unsupported. Method calls and optional checks are left out, because
        # without an instance we cannot know whether they would have applied to the class.
        if job.check is None and job.variant != "method":
            self._report.calls.setdefault((job.op, job.variant), 0)

    def add_loss(self, job: Job, call: Calling | None, loss: str) -> None:
        if call is None:
            self._report.skipped[job.op, job.check or job.variant] = loss
        else:
            crash = Difference(job.check or "crash", loss, loss)
            self.add(job, call, Outcome(differences=[crash], lost=True))

    def finish(self) -> Sweep:
        report = self._report
        if not report.checked:
            return Sweep(report, f"check_subclass compared nothing: {self._why_no_calls()}")
        if report.values_unread == report.checked:
            return Sweep(report, "check_subclass could read the values of no call")
        for check in self._settings.checks:
            if not any(count for (_, part), count in report.calls.items() if part == check):
                refusals = [error for (_, part), error in report.declined.items() if part == check]
                reason = "it does not apply to these ops and this dtype, even for plain tensors"
                if refusals:
                    reason = f"the class declined every call. The first raised {refusals[0]}"
                return Sweep(report, f"the {check} check compared nothing: {reason}")
        return Sweep(report, None)

    def _why_no_calls(self) -> str:
        report, settings = self._report, self._settings
        if report.declined:
            (op, _), error = next(iter(report.declined.items()))
            return f"the class declined every call. The first, to {op}, raised {error}"
        if report.skipped:
            loss = next(iter(report.skipped.values()))
            return f"the worker was lost while it ran plain tensors: {loss}"
        if self._wrap_error:
            return f"`wrap` took no tensor. The first time it raised {self._wrap_error}"
        return (
            f"the ops have no {settings.device.upper()} sample with a tensor for {settings.dtype}"
        )

    def _file(
        self,
        findings: list[Finding],
        job: Job,
        call: Calling,
        differences: list[Difference],
        lost: bool,
    ) -> None:
        for kind, cause, detail, _ in differences:
            if not any((f.op, f.variant, f.kind) == (job.op, job.variant, kind) for f in findings):
                detail = f"{call.text}: {detail}"
                repro = self._repros.write(job, call.sample, kind, detail, lost=lost)
                findings.append(Finding(job.op, job.variant, kind, cause, detail, repro))


def _needs_fresh_workers(settings: Settings) -> bool:
    """Whether a forked worker would be unable to do the work."""
    if settings.device != "cpu":
        return True

    # With an accelerator present, the caller's first backward pass starts autograd's threads.
    # From then on torch refuses every backward pass in a forked child, even on the CPU.
    def backward_fails() -> Iterator[bool]:
        yield raises(lambda: torch.ones((), requires_grad=True).exp().backward())

    return "gradient" in settings.checks and any(list(in_child(backward_fails, timeout_s=None)))


def _supervise(settings: Settings) -> Iterator[tuple[int, int] | Sweep]:
    """Yields (ops done, ops in all) as it goes, and the result last."""
    hide_accelerators()
    infos = select_ops(settings.ops)
    if "gradient" in settings.checks:
        infos = [*infos, *boundary_ops()]
    jobs, ops_done = [], []
    for number, info in enumerate(infos):
        for job in jobs_of(info, settings.checks):
            jobs.append(job)
            ops_done.append(number)
    fresh = _needs_fresh_workers(settings)
    if "compile" in settings.checks and not fresh:
        warm_up()
    tally = _Tally(settings)
    index = 0
    while index < len(jobs):
        call, started = None, False
        worker = partial(work, settings, jobs, index)
        messages = in_child(worker, timeout_s=settings.timeout_s, fresh=fresh)
        try:
            with contextlib.closing(messages):
                for message in messages:
                    if isinstance(message, Working):
                        index, call, started = message.job, None, True
                        yield ops_done[index], len(infos)
                    elif isinstance(message, Calling):
                        call = message
                    elif isinstance(message, WrapRefused):
                        tally.add_wrap_error(jobs[index], message.error)
                    elif call and isinstance(message, Outcome):
                        tally.add(jobs[index], call, message)
        except ChildLost as loss:
            if not started:
                raise RuntimeError(f"the process for the calls did not start: {loss}") from loss
            tally.add_loss(jobs[index], call, str(loss))
        index += 1
    yield tally.finish()


def sweep(settings: Settings) -> Sweep:
    messages = in_child(partial(_supervise, settings), timeout_s=None, leader=True)
    with contextlib.closing(messages), contextlib.ExitStack() as stack:
        bar = None
        for message in messages:
            if isinstance(message, Sweep):
                return message
            done, total = message
            if not sys.stderr.isatty():
                continue  # Even a disabled bar would leave a thread in the caller's process.
            if bar is None:
                bar = stack.enter_context(tqdm(total=total, unit="op", leave=False))
            bar.update(done - bar.n)
    raise AssertionError("the supervisor ends with a result or an error")


SAMPLES_PER_OP, TIMEOUT_S = 4, 15.0
_LONGEST_TIMEOUT_S = 24 * 3600  # The system call that waits rejects infinity and very long times.


def make_settings(
    wrap: Convert,
    *,
    unwrap: Convert | None,
    ops: Iterable[str] | None,
    dtype: torch.dtype,
    samples_per_op: int = SAMPLES_PER_OP,
    timeout_s: float = TIMEOUT_S,
    checks: Iterable[str],
    device: torch.device | str,
    tolerance: float | None,
) -> Settings:
    """Checks the arguments of `check_subclass`."""
    if not callable(wrap):
        raise TypeError(f"wrap must be a function from tensor to tensor, not {wrap!r}")
    if not (unwrap is None or callable(unwrap)):
        raise TypeError(f"unwrap must be a function from tensor to tensor, not {unwrap!r}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    names = None if ops is None else list(ops)
    if isinstance(ops, str) or not all(isinstance(name, str) for name in names or ()):
        raise TypeError(f"ops must be a list of OpInfo names, such as ['add'], not {ops!r}")
    if names == []:
        raise ValueError("ops is empty, so nothing would be compared. None selects every op")
    if not isinstance(samples_per_op, Integral):
        raise TypeError(f"samples_per_op must be an integer, not {samples_per_op!r}")
    if not isinstance(timeout_s, Real):
        raise TypeError(f"timeout_s must be a number of seconds, or math.inf, not {timeout_s!r}")
    if samples_per_op < 1 or not timeout_s > 0:
        raise ValueError(f"expected positive values, not {samples_per_op=} and {timeout_s=}")
    if isinstance(checks, str):
        raise TypeError(f"checks must be a list of names, such as [{checks!r}], not {checks!r}")
    checks = tuple(dict.fromkeys(checks))
    for check in checks:
        if check not in CHECKS:
            raise ValueError(f"unknown check {check!r}: expected one of {', '.join(CHECKS)}")
    if not (tolerance is None or 0 <= tolerance < float("inf")):
        raise ValueError(f"tolerance must be a fraction such as 0.02, not {tolerance!r}")
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"unknown device {device!r}: {error}") from error
    if device.type == "meta":
        raise ValueError("tensors on the meta device have no values to compare")
    device = "cpu" if device.type == "cpu" else str(device)
    subject = Subject(wrap, unwrap, tolerance)
    timeout_s = min(timeout_s, _LONGEST_TIMEOUT_S)
    return Settings(subject, names, dtype, samples_per_op, timeout_s, checks, device)


def check_subclass(
    wrap: Convert,
    *,
    unwrap: Convert | None = None,
    ops: Iterable[str] | None = None,
    dtype: torch.dtype = torch.float32,
    samples_per_op: int = SAMPLES_PER_OP,
    timeout_s: float = TIMEOUT_S,
    checks: Iterable[str] = (),
    device: torch.device | str = "cpu",
    tolerance: float | None = None,
) -> Report:
    """Finds the ops in which a tensor subclass departs from a plain tensor.

    >>> from torch.testing._internal.two_tensor import TwoTensor
    >>> report = check_subclass(lambda t: TwoTensor(t, t.clone()), ops=["sin", "t"])
    >>> [(finding.op, finding.variant, finding.kind) for finding in report.findings]
    [('sin', 'out_empty', 'metadata')]

    Each sample of torch's OpInfo database runs on plain and on wrapped tensors, in every variant
    that its op has: as a function, as a method, in place, with an `out=` of the right size, with an
    empty `out=`, and with only the weight wrapped. The calls run in child processes.

    On the CPU those are forked, so give a distributed class a mesh of one rank. For another device
    they are fresh interpreters, and the module of `wrap` must import whatever adds that device to
    torch. Each call of this function takes seconds to load the database, so pass it many ops.

    Beside NotImplementedError, a `raise` or an `assert` whose message has "support" or
    "implemented" in it is a refusal and no finding. Random and uninitialized values are not
    compared. The `gradient` check compares first derivatives, and the `compile` check the forward
    pass with static shapes.

    Args:
        wrap: Makes an instance from a plain tensor, which it may keep. If it raises for a tensor,
            that tensor is passed to the op unwrapped.
        unwrap: Gives an instance's values as a plain tensor. By default the checker tries the
            inner tensors, the usual decoding methods and `copy_`.
        ops: OpInfo names. The default is all of them. "div" means each of its forms, and
            "div.floor_rounding" one.
        dtype: The dtype of the samples.
        samples_per_op: How many of each op's samples to take, evenly spaced.
        timeout_s: A call that takes longer is a `crash` finding.
        checks: Any of "gradient", "compile" and "serialization", to run as well.
        device: Where the samples are made.
        tolerance: How far a result may be off, as a fraction of its largest element. By default
            this follows from how the class is seen to round, and is at most a quarter. Raise it for
            a kernel that also quantizes its activations, or for fewer than four bits.

    Raises:
        ValueError: An op, a check or the device is unknown.
        RuntimeError: There is no finding only because nothing could be compared.
    """
    result = sweep(
        make_settings(
            wrap,
            unwrap=unwrap,
            ops=ops,
            dtype=dtype,
            samples_per_op=samples_per_op,
            timeout_s=timeout_s,
            checks=checks,
            device=device,
            tolerance=tolerance,
        )
    )
    if not result.report.findings:
        result.require_comparisons()
    return result.report
