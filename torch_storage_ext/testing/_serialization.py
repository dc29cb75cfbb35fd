"""The `serialization` check: instances against their copies by pickle, torch.save and deepcopy."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import opinfo
from torch_storage_ext.testing._calls import Arguments, Call, copies, map_once
from torch_storage_ext.testing._compare import observe_plain
from torch_storage_ext.testing._contents import holders, storage_of
from torch_storage_ext.testing._observe import Observation, observe
from torch_storage_ext.testing._outcome import Difference, Outcome, judge, raises
from torch_storage_ext.testing._subject import NothingToCompare, Subject, Twins
from torch_storage_ext.testing._values import close, describe_mismatch

_local_classes: dict[int, type] = {}


def _local_class(key: int) -> type:
    return _local_classes[key]


class _Pickler(pickle.Pickler):
    """Also takes a class that has no importable name, such as one defined inside a test."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and raises(lambda: pickle.dumps(obj)):
            _local_classes[id(obj)] = obj
            return _local_class, (id(obj),)
        return NotImplemented


def _through_pickle(obj: Any) -> Any:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(obj)
    return pickle.loads(buffer.getvalue())


def _through_torch_save(obj: Any) -> Any:
    buffer = io.BytesIO()
    torch.save(obj, buffer, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


_ROUND_TRIPS: dict[str, Callable[[Any], Any]] = {
    "pickle": _through_pickle,
    "torch.save": _through_torch_save,
    "deepcopy": copy.deepcopy,
}


def _changes(name: str, new: Tensor, old: Tensor, subject: Subject) -> Iterator[tuple[str, str]]:
    """Yields each way in which `new` is no faithful copy of `old`, as a cause and a detail."""
    for what, actual, expected in [
        ("class", type(new), type(old)),
        *((key, getattr(new, key), getattr(old, key)) for key in ("shape", "dtype", "device")),
    ]:
        if actual != expected:
            yield f"changes the {what}", f"{name} has {what} {actual}, not {expected}"
    # Every reading must agree. The codes can be intact while the scale that decodes them is lost.
    after, before = list(subject.readings(new)), list(subject.readings(old))
    if len(after) < len(before):
        yield "changes the values", f"{name} can no longer be read"
    for actual, expected in zip(after, before, strict=False):
        if not close(actual, expected):
            yield "changes the values", describe_mismatch(name, actual, expected)


def _shares_data(a: Tensor, b: Tensor) -> bool:
    ours = {storage_of(holder) for holder in holders(a) if holder.numel()} - {None}
    return any(storage_of(holder) in ours for holder in holders(b))


def _faults(
    round_trip: Callable[[Any], Any],
    call: Call,
    subject: Subject,
    original: Observation,
    arguments: Arguments,
) -> Iterator[tuple[str, str]]:
    # The results are copied too, because they include views, which `wrap` never makes.
    for name, tensor in original.tensors.items():
        duplicate = round_trip(tensor)
        yield from _changes(f"the copy of {name}", duplicate, tensor, subject)
        if _shares_data(duplicate, tensor):
            yield "shares the data", f"the copy of {name} has the memory of the original"
    # A copy may have lost an attribute that only a kernel reads, so the op is run on copies too.
    if not _depends_on_layout(call):
        for name, tensor in observe(call, map_once(round_trip, arguments)).tensors.items():
            expected = original.tensors.get(name, tensor)
            yield from _changes(f"with copies as arguments, {name}", tensor, expected, subject)


def _works_for_plain_tensors(
    round_trip: Callable[[Any], Any], call: Call, subject: Subject, twins: Twins
) -> bool:
    """It may not: torch cannot pickle some dtypes, or resize a storage that it has loaded."""
    try:
        plain = observe_plain(call, twins)
        return not any(_faults(round_trip, call, subject, plain, copies(twins.plain)))
    except Exception:
        return False


def _depends_on_layout(call: Call) -> bool:
    """Whether the call may give another result on correct copies of its arguments.

    torch deep-copies a wrapper by cloning it, which keeps neither its strides nor its offset.
    """
    return call.info.name.startswith("as_strided") or any(
        tensor.layout == torch.strided and (tensor.storage_offset() or not tensor.is_contiguous())
        for tensor in call.to_wrap()
    )


def check_serialization(call: Call, subject: Subject) -> Outcome:
    twins = subject.twins(call)
    if not twins.readable or opinfo.leaves_memory_uninitialized(call.info):
        raise NothingToCompare
    try:
        original = observe(call, twins.wrapped)
    except Exception as error:
        raise NothingToCompare from error  # The ordinary comparison has reported it.
    outcome = Outcome(compared=False)
    for label, round_trip in _ROUND_TRIPS.items():
        arguments = subject.twins(call).wrapped
        try:
            fault = next(_faults(round_trip, call, subject, original, arguments), None)
        except Exception as error:
            part = judge(error, "serialization", label)
        else:
            part = Outcome()
            if fault:
                cause, detail = f"{label} {fault[0]}", f"after {label}, {fault[1]}"
                part.differences.append(Difference("serialization", cause, detail))
        if not part.differences or _works_for_plain_tensors(round_trip, call, subject, twins):
            outcome = outcome.merge(part)
    return outcome
