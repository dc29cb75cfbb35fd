"""Keeps a budget's weights in step with its models and optimizers."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.types import Device

from torch_storage_ext import _C
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext._torch.modules import trained_flags
from torch_storage_ext.offload._weights import refusals, updates
from torch_storage_ext.offload._weights.finding import (
    Found,
    model_tensors,
    parameters_of,
    state_tensors,
    unwrapped,
)
from torch_storage_ext.offload._weights.placing import move_model, send_excess_home
from torch_storage_ext.offload._weights.roster import Roster


class Manager:
    """It holds models, optimizers and the engine weakly, and leaves nothing on a model."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._engine: Callable[[], _C.Engine | None] = lambda: None
        self._models: list[weakref.ref[nn.Module]] = []
        # Each with the number of entries that its state had when it was last searched.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._modules: list[weakref.ref[nn.Module]] = []  # Those with parameters of their own.
        self._trained: list[bool] | None = None  # Of those parameters, at the last search.

    def manage(
        self, engine: _C.Engine, model: nn.Module, optimizer: Optimizer | None, device: Device
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer or None, not {type(optimizer).__name__}"
                ". For several optimizers, call manage once for each."
            )
        optimizer = optimizer and unwrapped(optimizer)
        refusals.check_model(model)
        found = model_tensors(model)
        target = None if device is None else _with_index(torch.device(device))
        for each in _devices(found) if target is None else {target}:
            refusals.check_device(each)

        roster, self._engine = self._roster, weakref.ref(engine)
        if target is not None:
            move_model(roster, model, target, found)
        before = set(roster.weights)
        try:
            self._take_up([*self._living_models(), model], [optimizer] if optimizer else [])
        except BaseException:
            # Those that have not left are as they were. A refusal comes before any has.
            for weight in set(roster.weights) - before:
                if not weight.has_home():
                    del roster.weights[weight]
            raise
        if not any(model is known for known in self._living_models()):
            self._models.append(weakref.ref(model))
        if optimizer is not None and optimizer not in self._optimizers:
            self._hook(optimizer)

    def refresh(self) -> None:
        """Before each block. It notices layers that were thawed, frozen or given new storages."""
        if self._models:
            self._forget_the_dead()
            modules = (module for each in self._modules if (module := each()) is not None)
            if trained_flags(modules) != self._trained:
                for model in self._living_models():
                    refusals.check_model(model)
                self._take_up(self._living_models(), [])
            for optimizer, entries in list(self._optimizers.items()):
                if entries != _count_entries(optimizer):
                    self._settle_state(optimizer)
        self._tell_engine()

    def _forget_the_dead(self) -> None:
        """Others may have taken their places, so the next search must be made."""
        kinds = self._roster.forget_the_dead()
        if kinds - {"state"}:
            self._trained = None
        if "state" in kinds:
            self._optimizers.update(dict.fromkeys(self._optimizers, -1))

    def _living_models(self) -> list[nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def _take_up(self, models: list[nn.Module], new_optimizers: list[Optimizer]) -> None:
        roster = self._roster
        roster.forget_the_dead()
        whole = nn.ModuleList(models)
        found = model_tensors(whole)
        roster.devices = set().union(*(_devices(model_tensors(model)) for model in whole))
        frozen = [(h, each.kind) for each in found if each.kind != "trained" for h in each.holders]
        roster.add_all(frozen)
        roster.put_last(tensor for tensor, _ in frozen)
        for optimizer in (*self._optimizers, *new_optimizers):
            self._add_state(optimizer)
        for each in found:
            if each.kind == "trained":
                self._thaw(each)
        for device in roster.devices:
            send_excess_home(roster, device, found)
        self._modules = [
            weakref.ref(module) for module in whole.modules() if trained_flags([module])
        ]
        self._trained = trained_flags(whole.modules())
        self._tell_engine()

    def _thaw(self, trained: Found) -> None:
        for weight in map(_C.Weight.of, trained.holders):
            if weight is not None:
                room = self._roster.room(weight.device)
                if weight in room.next_to_leave:
                    room.next_to_leave.remove(weight)
                room.make(weight.nbytes * (weight.place() == "at home"))
                with contextlib.suppress(torch.OutOfMemoryError):  # At home it is right as well.
                    weight.prefetch()
                weight.prepare_use()
                weight.release()
                self._roster.forget_the_dead()

    def _add_state(self, optimizer: Optimizer) -> None:
        state = state_tensors(optimizer, parameters_of(optimizer))
        self._roster.add_all([(tensor, "state") for tensor in state])

    def _tell_engine(self) -> None:
        if self._roster.has_changed and (engine := self._engine()) is not None:
            engine.manage(list(self._roster.weights))
            self._roster.has_changed = False

    def _hook(self, optimizer: Optimizer) -> None:
        def hook(method: Callable[..., Any]) -> Callable[..., Any]:
            return functools.partial(_call_if_alive, weakref.ref(self), method)

        optimizer.register_step_pre_hook(hook(Manager._before_update))
        optimizer.register_step_post_hook(hook(Manager._after_update))
        optimizer.register_load_state_dict_pre_hook(hook(Manager._before_loading))
        optimizer.register_load_state_dict_post_hook(hook(Manager._settle_state))
        self._optimizers[optimizer] = _count_entries(optimizer)

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
        if args[0] is optimizer and updates.can_update_in_chunks(optimizer):
            return (updates.StandIn(optimizer, self._roster), *args[1:]), kwargs
        return None

    def _before_loading(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        return updates.with_state_in_place(optimizer, self._roster, state_dict)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        is_known = self._optimizers[optimizer] == _count_entries(optimizer)
        if not (is_known and updates.can_update_in_chunks(optimizer)):
            self._settle_state(optimizer)

    def _settle_state(self, optimizer: Optimizer) -> None:
        self._forget_the_dead()
        self._add_state(optimizer)
        self._optimizers[optimizer] = _count_entries(optimizer)
        for device in self._roster.devices:
            self._roster.room(device).make(0)
        self._tell_engine()

    def _may_move(self) -> bool:
        return not any(map(refusals.is_capturing, self._roster.devices))


def _call_if_alive(manager: "weakref.ref[Manager]", method: Callable[..., Any], *args: Any) -> Any:
    # A compiled update runs as it is, and the next block finds its state.
    return None if torch.compiler.is_compiling() else _call(manager(), method, *args)


@outside_dynamo
def _call(manager: Manager | None, method: Callable[..., Any], *args: Any) -> Any:
    return method(manager, *args) if manager is not None and manager._may_move() else None


def _count_entries(optimizer: Optimizer) -> int:
    return sum(len(each) for each in optimizer.state.values() if isinstance(each, dict))


def _devices(found: list[Found]) -> set[torch.device]:
    """What a model on an accelerator keeps on the CPU is not under the limit."""
    devices = {holder.device for each in found for holder in each.holders}
    return devices - {torch.device("cpu")} or devices


def _with_index(device: torch.device) -> torch.device:
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    return torch.empty(0, device=device).device
