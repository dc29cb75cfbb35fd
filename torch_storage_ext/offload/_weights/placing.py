"""Brings a model's weights under the limit before its first step."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from torch_storage_ext._torch.modules import convert_tensors
from torch_storage_ext._torch.progress import progress_bar
from torch_storage_ext.offload._weights import refusals
from torch_storage_ext.offload._weights.finding import (
    Found,
    holders,
    in_leaving_order,
    storage_bytes,
)
from torch_storage_ext.offload._weights.room import mapped_files, send_home, takes_room
from torch_storage_ext.offload._weights.roster import Roster

_QUIET_BYTES = 256 << 20  # Moving less is over before a progress bar could be read.
_TRIM_BYTES = 256 << 20


def send_excess_home(roster: Roster, device: torch.device, found: list[Found]) -> None:
    """For weights that are on `device`, and on the roster."""
    room = roster.room(device)
    movable = [weight for weight in room.next_to_leave if takes_room(weight)]
    tensors = [holder for each in found for holder in each.holders if holder.device == device]
    total_bytes = room.used_bytes() + sum(file.unread_bytes for file in mapped_files(tensors))
    missing = room.bytes_to_send(total_bytes, sum(weight.nbytes for weight in movable))
    leaving = movable[: _count_to_reach(missing, [weight.nbytes for weight in movable])]
    homeless_bytes = sum(weight.nbytes for weight in leaving if not weight.has_home())
    needed_bytes = _with_partners(
        homeless_bytes, sum(each.nbytes for each in movable if not each.has_home())
    )
    if device.type == "cpu":
        refusals.check_disk(roster.directory, needed_bytes)
    else:
        refusals.check_host_memory(needed_bytes)
    with _progress(homeless_bytes) as bar:
        for weight in leaving:
            nbytes = 0 if weight.has_home() else weight.nbytes
            send_home(weight)
            bar.update(nbytes)


def move_model(roster: Roster, model: nn.Module, device: torch.device, found: list[Found]) -> None:
    """`model.to(device)`. What will not fit goes first, a tensor at a time, and on to its home.

    Each tensor passes through the card, so that a subclass's own `to` is what moves it. It empties
    `found`, which would keep the originals alive.
    """
    if device.type != "cpu":
        _move_excess(roster, model, device, found)
    found.clear()
    model.to(device)
    for module in model.modules():  # accelerate reads this to learn where the model is.
        if isinstance(places := vars(module).get("hf_device_map"), dict):
            places.update(dict.fromkeys(places, device))


def _move_excess(
    roster: Roster, model: nn.Module, device: torch.device, found: list[Found]
) -> None:
    found[:] = [each for each in found if each.tensor.device != device]
    refusals.check_card(device, _bytes([each for each in found if each.kind == "trained"]))
    room, frozen = roster.room(device), in_leaving_order(found)
    missing = room.bytes_to_send(room.used_bytes() + _bytes(found), _bytes(frozen))
    leaving = frozen[: _count_to_reach(missing, [_bytes([each]) for each in frozen])]
    if not leaving:
        return
    refusals.check_host_memory(
        _with_partners(_bytes(leaving), _bytes(frozen)) - _freed_host_bytes(frozen)
    )
    homes = roster.homes(device, [holder for each in leaving for holder in each.holders])
    plan = {id(each.tensor): (each.kind, _bytes([each])) for each in leaving}
    del frozen, leaving
    found.clear()
    untrimmed_bytes = 0

    def move(tensor: Tensor) -> Tensor:
        nonlocal untrimmed_bytes
        if id(tensor) not in plan:
            return tensor
        kind, nbytes = plan[id(tensor)]
        nbytes *= tensor.device != device  # A tied tensor comes again.
        if untrimmed_bytes > _TRIM_BYTES:
            untrimmed_bytes = 0
            _give_back_heap()
        moved = tensor.to(device)
        for holder in roster.newcomers(holders(moved)):
            if (weight := roster.add(holder, kind, homes)) is not None:
                send_home(weight)
        untrimmed_bytes += nbytes
        bar.update(nbytes)
        return moved

    roster.devices.add(device)
    with _progress(sum(nbytes for _, nbytes in plan.values())) as bar:
        convert_tensors(model, move)


def _with_partners(leaving_bytes: int, movable_bytes: int) -> int:
    """In a step, each weight that comes to the device sends another one home."""
    return min(2 * leaving_bytes, movable_bytes)


def _bytes(found: list[Found]) -> int:
    return sum(storage_bytes(holder for each in found for holder in each.holders))


def _freed_host_bytes(found: list[Found]) -> int:
    """What moving them frees. The pages of a mapped file count as free already."""
    tensors = [holder for each in found for holder in each.holders if holder.is_cpu]
    files = mapped_files(tensors)
    return sum(storage_bytes(t for t in tensors if not any(file.holds(t) for file in files)))


def _count_to_reach(total: int, sizes: list[int]) -> int:
    for count, size in enumerate(sizes):
        if total <= 0:
            return count
        total -= size
    return len(sizes)


def _progress(nbytes: int) -> Any:
    return progress_bar("Moving weights", nbytes, shown=nbytes > _QUIET_BYTES)


def _give_back_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which could add up to a second copy."""
    if (trim := getattr(ctypes.pythonapi, "malloc_trim", None)) is not None:
        trim(0)
