"""Says how a call on wrapped tensors departs from the same call on plain ones."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import opinfo
from torch_storage_ext.testing._calls import Call, copies
from torch_storage_ext.testing._contents import holders, payload, storage_of
from torch_storage_ext.testing._observe import Observation, metadata, observe
from torch_storage_ext.testing._outcome import Control, Difference, Outcome, judge
from torch_storage_ext.testing._subject import (
    NEVER_ROUNDED,
    ROUNDED_ONCE,
    ROUNDED_REPEATEDLY,
    NothingToCompare,
    Rounding,
    Subject,
    Twins,
)
from torch_storage_ext.testing._values import close


def _pairs(plain: Observation, wrapped: Observation) -> Iterator[tuple[str, str]]:
    names = [name for name in plain.tensors if name in wrapped.tensors]
    return combinations(names, 2)


def _identity(plain: Observation, wrapped: Observation) -> Iterator[Difference]:
    for a, b in _pairs(plain, wrapped):
        expected = plain.tensors[a] is plain.tensors[b]
        if expected and wrapped.tensors[a] is not wrapped.tensors[b]:
            yield Difference("identity", "a new object is returned", f"{b} is not {a}")
        if not expected and wrapped.tensors[a] is wrapped.tensors[b]:
            yield Difference("identity", "an object is returned again", f"{b} is {a}")


def _data_shared(a: Tensor, b: Tensor) -> bool | None:
    """Whether `b` keeps its elements in `a`'s memory. None if its inner tensors do not show it."""
    theirs = {storage_of(holder) for holder in holders(a)} - {None}
    elements = payload(b)
    shared = {storage_of(holder) in theirs for holder in elements or holders(b)}
    if not theirs or not shared or a.numel() == 0 or b.numel() == 0:
        return None
    return shared.pop() if len(shared) == 1 else None


def _alias(plain: Observation, wrapped: Observation) -> Iterator[Difference]:
    expected = {name: storage_of(tensor) for name, tensor in plain.tensors.items()}
    actual = {name: storage_of(tensor) for name, tensor in wrapped.tensors.items()}
    for a, b in _pairs(plain, wrapped):
        if None in (expected[a], expected[b], actual[a], actual[b]):
            continue
        should, does = expected[a] == expected[b], actual[a] == actual[b]
        # For two results we skip the inner data, because a split returns hundreds of pairs.
        is_input = a in plain.storages_before
        data = _data_shared(wrapped.tensors[a], wrapped.tensors[b]) if is_input else None
        if should and data is False:
            yield Difference("alias", "a view is a copy", f"{b} has a copy of the data of {a}")
        elif should and not does:
            yield Difference("alias", "a view has a storage of its own", f"{b} does not alias {a}")
        elif not should and (does or data):
            what = "storage" if does else "data"
            yield Difference("alias", "a copy is a view", f"{b} shares the {what} of {a}")
    for name, before in plain.storages_before.items():
        if before == expected[name] and wrapped.storages_before[name] != actual[name]:
            yield Difference("alias", "an argument leaves its views", f"{name} has a new storage")


def _metadata(plain: Observation, wrapped: Observation) -> Iterator[Difference]:
    if plain.tensors.keys() != wrapped.tensors.keys():
        counts = [len(side.tensors) - len(side.storages_before) for side in (wrapped, plain)]
        yield Difference(
            "metadata", "wrong number of results", "{} tensors returned, not {}".format(*counts)
        )
        return
    for name, tensor in plain.tensors.items():
        expected, actual = metadata(tensor), metadata(wrapped.tensors[name])
        for key in expected:
            if actual.get(key) != expected[key]:
                role = "an argument" if name in plain.storages_before else "a result"
                got, want = actual.get(key), expected[key]
                if key == "strides":
                    got, want = wrapped.tensors[name].stride(), tensor.stride()
                yield Difference(
                    "metadata", f"{role} has the wrong {key}", f"{name} has {key} {got}, not {want}"
                )
                break


def _version(plain: Observation, wrapped: Observation) -> Iterator[Difference]:
    for name, expected in plain.version_bumps.items():
        actual = wrapped.version_bumps[name]
        # Some of torch's kernels bump twice. Autograd needs only one bump, so fewer are accepted.
        if actual > expected or (expected and not actual):
            cause = "a version is bumped too often" if actual else "a write bumps no version"
            yield Difference("version", cause, f"{name}'s version rose by {actual}, not {expected}")


def _same_object(actual: Any, expected: Any) -> bool:
    if isinstance(expected, float | complex) and isinstance(actual, float | complex):
        return close(torch.tensor(actual), torch.tensor(expected))
    return bool(actual == expected)


def _value(
    plain: Observation, wrapped: Observation, subject: Subject, rounding: Rounding, slack: int
) -> Iterator[Difference]:
    for name, expected in plain.other_results.items():
        actual = wrapped.other_results.get(name, expected)
        if not _same_object(actual, expected):
            yield Difference("value", "wrong values", f"{name} is {actual!r}, not {expected!r}")
    for name, expected in plain.tensors.items():
        actual = wrapped.tensors.get(name)
        if actual is None or actual.shape != expected.shape:
            continue  # This is reported as a metadata finding.
        # The plain call was given the decoded arguments, so rounding can explain a difference only
        # in a result that the class has encoded again.
        own_slack = NEVER_ROUNDED if type(actual) is Tensor else slack
        if not subject.holds(actual, expected, rounding, own_slack):
            yield Difference("value", "wrong values", subject.describe(name, actual, expected))


def differences(
    call: Call,
    subject: Subject,
    twins: Twins,
    plain: Observation,
    wrapped: Observation,
    slack: int = ROUNDED_ONCE,
) -> list[Iterator[Difference]]:
    """A lazy search for each kind of difference."""
    searches = [search(plain, wrapped) for search in (_alias, _identity, _metadata, _version)]
    if twins.readable and not opinfo.leaves_memory_uninitialized(call.info):
        searches.append(_value(plain, wrapped, subject, twins.rounding, slack))
    return searches


def _first_of_each_kind(searches: list[Iterator[Difference]]) -> dict[str, Difference]:
    return {found.kind: found for search in searches if (found := next(search, None))}


def observe_plain(call: Call, twins: Twins) -> Observation:
    try:
        return observe(call, copies(twins.plain))
    except Exception as error:
        # The class's rounding can make an argument invalid, for example a matrix singular.
        raise NothingToCompare from error


def compare(call: Call, subject: Subject) -> Outcome:
    """The ordinary comparison of a call on wrapped and plain tensors, which every sweep makes."""
    twins = subject.twins(call)
    plain = observe_plain(call, twins)
    try:
        wrapped = observe(call, twins.wrapped)
    except Exception as error:
        return judge(error, "error", "the call", lambda: observe(call, twins.wrapped_by(Control)))
    outcome = Outcome(values_read=twins.readable)
    if twins.misreading:
        outcome.differences.append(Difference("value", "values cannot be read", twins.misreading))
    found = _first_of_each_kind(differences(call, subject, twins, plain, wrapped))
    if not found:
        return outcome

    # Some of torch's composite ops take another path for every subclass. A dispatch mode sends
    # plain tensors down that path too. A difference that they show there is not the class's fault.
    arguments = copies(twins.plain)
    try:
        with opinfo.PassThrough() as mode:
            detour = observe(call, arguments)
    except Exception:
        detour = plain
    if mode.drew_random_numbers:
        found.pop("value", None)  # A class is free to draw its numbers in another order.
    slack = ROUNDED_REPEATEDLY if mode.computing_ops > 1 else ROUNDED_ONCE
    remaining = _first_of_each_kind(differences(call, subject, twins, detour, wrapped, slack))
    if "value" in found and any(_value(plain, detour, subject, Rounding(), NEVER_ROUNDED)):
        # torch's two paths give different values, so there is no right answer to compare with.
        remaining.pop("value", None)
        remaining.pop("version", None)
    elif "value" not in remaining:
        found.pop("value", None)  # The rounding of the op's intermediate results explains it.
    for kind, difference in found.items():
        if kind in remaining:
            outcome.differences.append(remaining[kind])
        else:
            outcome.before_dispatch.append(difference)
    return outcome
