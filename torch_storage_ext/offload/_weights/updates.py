"""Keeps an optimizer's state, and the temporaries of its update, under the limit.

Note [Updating in chunks]
~~~~~~~~~~~~~~~~~~~~~~~~~
A first update makes all of the state at once, and a foreach update makes temporaries as large as
all the parameters. torch's optimizers, but for LBFGS, update each parameter by itself, in a loop
over `param_groups`. So a hook gives `step` a stand-in for the optimizer, whose groups are cut into
chunks as the loop asks for them. Between two chunks the new state becomes weights, and room is made
for the next. The optimizer itself is never changed, so an exception leaves nothing to undo.

Another library's `step` may compute something over a whole group. It runs as it is, and its state
is managed once it exists.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_storage_ext import _C
from torch_storage_ext.offload._weights.finding import parameters_of, state_tensors, storage_bytes
from torch_storage_ext.offload._weights.room import Room
from torch_storage_ext.offload._weights.roster import Roster

# The most that one of torch's optimizers makes of each, as a multiple of the parameter's size.
_MOST_STATE = _MOST_TEMPORARIES = 3
# However full the device is, a chunk may need this share of the limit. That bounds their number.
_LEAST_CHUNK_SHARE = 1 / 64


def can_update_in_chunks(optimizer: Optimizer) -> bool:
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, torch.optim.LBFGS)


class StandIn:
    """The optimizer, with other `param_groups`. See Note [Updating in chunks]."""

    def __init__(self, optimizer: Optimizer, roster: Roster) -> None:
        self._optimizer = optimizer
        self.param_groups = _Chunks(optimizer, roster)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


class _Chunks:
    def __init__(self, optimizer: Optimizer, roster: Roster) -> None:
        self._optimizer, self._roster = optimizer, roster
        self._rooms: dict[torch.device, Room] = {}
        self._homes: dict[torch.device, _C.Homes] = {}
        self._state_multiple = _MOST_STATE

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for group in self._optimizer.param_groups:
            updated = [parameter for parameter in group["params"] if parameter.grad is not None]
            devices = {parameter.device for parameter in updated}
            if not devices or not devices <= self._roster.devices:
                yield group
                continue
            for device in sorted(devices, key=str):
                if device not in self._rooms:
                    self._rooms[device] = self._roster.room(device)
                there = [parameter for parameter in updated if parameter.device == device]
                for chunk in self._cut(there, self._rooms[device], bool(group.get("fused"))):
                    yield {**group, "params": chunk}

    def _cut(self, parameters: list[Tensor], room: Room, is_fused: bool) -> Iterator[list[Tensor]]:
        need_bytes = sum(self._need_bytes(parameter, is_fused) for parameter in parameters)
        if need_bytes <= max(room.free_bytes(), 0):
            yield parameters
            if need_bytes and room.device.type == "cpu" and _C.absent_weight_bytes():
                self._take_state(parameters, room)
            return
        can_cut, start = all(map(_takes_the_usual_path, parameters)), 0
        while start < len(parameters):
            allowed = max(room.free_bytes() / 2, room.limit_bytes * _LEAST_CHUNK_SHARE)
            stop, need_bytes = start, 0
            while stop < len(parameters):
                more_bytes = self._need_bytes(parameters[stop], is_fused)
                if can_cut and stop > start and need_bytes + more_bytes > allowed:
                    break
                stop, need_bytes = stop + 1, need_bytes + more_bytes
            room.make(need_bytes)
            yield parameters[start:stop]
            self._take_state(parameters[start:stop], room)
            start = stop

    def _need_bytes(self, parameter: Tensor, is_fused: bool) -> int:
        nbytes = parameter.numel() * parameter.element_size()
        temporary_bytes = 0 if is_fused else _MOST_TEMPORARIES * nbytes
        state = self._optimizer.state.get(parameter)
        if not state:
            return temporary_bytes + self._state_multiple * nbytes
        # An accelerator updates the state where it lies. The CPU brings it in.
        if not parameter.is_cpu or not _C.absent_weight_bytes():
            return temporary_bytes
        weights = (_C.Weight.of(each) for each in state_tensors(self._optimizer, [parameter]))
        absent = (each for each in weights if each is not None and each.place() == "at home")
        return temporary_bytes + sum(weight.nbytes for weight in absent)

    def _take_state(self, parameters: list[Tensor], room: Room) -> None:
        """Their state has just been used, so it is the best to send home."""
        roster, device = self._roster, room.device
        state = state_tensors(self._optimizer, parameters)
        newcomers = [each for each in roster.newcomers(state) if each.device == device]
        if newcomers and device not in self._homes:
            total_bytes = sum(each.numel() * each.element_size() for each in parameters)
            self._state_multiple = round(sum(storage_bytes(state)) / total_bytes)
            later = [
                each.numel() * each.element_size()
                for each in parameters_of(self._optimizer)
                if each.grad is not None and not self._optimizer.state.get(each)
            ]
            self._homes[device] = roster.homes(device, newcomers, later * self._state_multiple)
        for tensor in newcomers:
            roster.add(tensor, "state", self._homes[device])
        for weight in map(_C.Weight.of, state):
            if weight is not None and weight.device == device:
                weight.prepare_use()  # On the CPU, the update has brought it in.
                room.next_to_leave.appendleft(weight)


def _takes_the_usual_path(parameter: Any) -> bool:
    """One unusual tensor sends its whole list to other kernels, which may round differently."""
    return (
        type(parameter) in (Tensor, nn.Parameter)
        and parameter.grad.layout is torch.strided
        and parameter.grad.stride() == parameter.stride()
        and parameter.permute(parameter.dim_order()).is_contiguous()
    )


def with_state_in_place(
    optimizer: Optimizer, roster: Roster, state_dict: dict[str, Any]
) -> dict[str, Any]:
    """Moves the large tensors one by one, where `load_state_dict` would move them all at once."""
    parameters = parameters_of(optimizer)
    keys = list(itertools.chain(*(group["params"] for group in state_dict["param_groups"])))
    if len(keys) != len(parameters):  # torch will say so.
        return state_dict
    state = dict(state_dict["state"])
    for device in roster.devices - {torch.device("cpu")}:
        moves = [
            (key, name, parameter.dtype)
            for key, parameter in zip(keys, parameters, strict=True)
            if parameter.device == device and parameter.is_floating_point()
            for name, value in state.get(key, {}).items()
            if type(value) is Tensor and value.device != device and name != "step"
        ]
        sizes = [state[key][name].numel() * dtype.itemsize for key, name, dtype in moves]
        room, homes = roster.room(device), roster.homes(device, [], sizes)
        for (key, name, dtype), nbytes in zip(moves, sizes, strict=True):
            if nbytes >= roster.min_bytes:
                room.make(nbytes)
                moved = state[key][name].to(device, dtype)
                state[key] = {**state[key], name: moved}
                if (weight := roster.add(moved, "state", homes)) is not None:
                    room.next_to_leave.appendleft(weight)
    return {**state_dict, "state": state}
