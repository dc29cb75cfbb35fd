"""The `compile` check: a call under torch.compile against the same call in eager mode."""

import contextlib
import functools
from collections.abc import Callable
from itertools import chain

import torch

from torch_storage_ext._torch import opinfo, traceable
from torch_storage_ext._torch.bare_wrapper import BareWrapper
from torch_storage_ext.testing._calls import Arguments, Call, copies, tensors_in
from torch_storage_ext.testing._compare import differences, observe_plain
from torch_storage_ext.testing._observe import Observation, observe
from torch_storage_ext.testing._outcome import Difference, Outcome, brief, trace_of
from torch_storage_ext.testing._subject import ROUNDED_REPEATEDLY, NothingToCompare, Subject, Twins

_DOES_NOT_COMPILE = "the call does not compile"
_OTHER_CLASS = "a result has another class"


@functools.cache
def warm_up() -> None:
    """A process's first compilation takes seconds, which must not count against a call's time."""
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))


def _draws_random_numbers(call: Call, twins: Twins) -> bool:
    arguments = copies(twins.plain)
    with opinfo.PassThrough() as mode:
        call.run(arguments)
    return bool(mode.drew_random_numbers)


def _faults(
    call: Call, subject: Subject, twins: Twins, new_arguments: Callable[[], Arguments]
) -> dict[str, Difference]:
    """What is wrong in the compiled call and right in the eager one, by its cause."""
    plain = observe_plain(call, twins)

    def faults_of(observation: Observation) -> list[Difference]:
        return list(
            chain(*differences(call, subject, twins, plain, observation, ROUNDED_REPEATEDLY))
        )

    try:
        eager = observe(call, new_arguments())
    except Exception as error:
        raise NothingToCompare from error  # The ordinary comparison has reported it.
    try:
        compiled = observe(call, new_arguments(), compiled=True)
    except Exception as error:
        return {
            _DOES_NOT_COMPILE: Difference(
                "compile", _DOES_NOT_COMPILE, brief(error), trace_of(error)
            )
        }

    for name, expected_bumps in plain.version_bumps.items():
        if expected_bumps:  # The compiler counts each write twice, which does no harm.
            compiled.version_bumps[name] = min(compiled.version_bumps[name], expected_bumps)

    known = faults_of(eager)
    ignore_values = any(fault.kind == "value" for fault in known)
    faults: dict[str, Difference] = {}
    for fault in faults_of(compiled):
        if fault.kind == "value" and (ignore_values or _draws_random_numbers(call, twins)):
            continue
        if fault not in known:
            faults.setdefault(fault.cause, fault._replace(kind="compile"))
    for name, tensor in compiled.tensors.items():
        actual, expected = type(tensor), type(eager.tensors.get(name, tensor))
        if actual is not expected:
            detail = f"{name} is a {actual.__name__}, not a {expected.__name__}"
            faults.setdefault(_OTHER_CLASS, Difference("compile", _OTHER_CLASS, detail))
    return faults


def check_compile(call: Call, subject: Subject) -> Outcome:
    twins = subject.twins(call)
    faults = _faults(call, subject, twins, lambda: subject.twins(call).wrapped)
    if not faults:
        return Outcome()

    wrappers = filter(opinfo.dispatches_to_python, tensors_in(twins.wrapped))
    if _DOES_NOT_COMPILE in faults and not all(map(traceable.is_traceable_wrapper, wrappers)):
        detail = "the class lacks __tensor_flatten__ or __tensor_unflatten__"
        faults[_DOES_NOT_COMPILE] = faults[_DOES_NOT_COMPILE]._replace(detail=detail)

    # The compiler has gaps of its own, for plain tensors and more of them for wrappers.
    of_plain = _faults(call, subject, twins, lambda: copies(twins.plain))
    if _DOES_NOT_COMPILE in of_plain:
        raise NothingToCompare
    of_torch = set(of_plain)
    if faults.keys() - of_torch:
        bare = Subject(BareWrapper, None)
        with contextlib.suppress(NothingToCompare):
            of_torch.update(_faults(call, bare, twins, lambda: twins.wrapped_by(BareWrapper)))
    outcome = Outcome()
    for cause, fault in faults.items():
        found = outcome.before_dispatch if cause in of_torch else outcome.differences
        found.append(fault)
    return outcome
