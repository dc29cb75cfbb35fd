"""What a budget knows of the job around its steps: the model, the updates and the evaluations."""

import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_storage_ext import _C
from torch_storage_ext.offload._facts import Census, OtherPeak
from torch_storage_ext.offload._weights.finding import (
    model_tensors,
    parameters_of,
    state_tensors,
    storage_bytes,
    unwrapped,
)


class Job:
    """It holds models and optimizers weakly.

    Attributes:
        peaks: For each device, the highest of each kind of work between steps.
    """

    def __init__(self) -> None:
        self.peaks: dict[torch.device, dict[str, OtherPeak]] = {}
        self._models = weakref.WeakValueDictionary[int, nn.Module]()
        self._optimizers = weakref.WeakSet[Optimizer]()
        self._steps_without_state = 0

    def add(self, model: nn.Module, optimizers: Iterable[object]) -> None:
        self._models[id(model)] = model
        self._optimizers.update(
            unwrapped(each) for each in optimizers if isinstance(each, Optimizer)
        )

    def note_step(self, number: int) -> None:
        if not any(optimizer.state for optimizer in self._optimizers):
            self._steps_without_state = number

    def note_peak(self, device: torch.device, name: str, peak: OtherPeak) -> None:
        peaks = self.peaks.setdefault(device, {})
        peaks[name] = max(peak, peaks.get(name, peak))

    def census(self, device: torch.device, step_number: int) -> Census | None:
        if not self._models:
            return None

        def total(tensors: Iterable[Tensor]) -> int:
            return sum(storage_bytes(each for each in tensors if each.device == device))

        found = model_tensors(nn.ModuleList(self._models.values()))
        optimizers = self._optimizers if step_number > self._steps_without_state else ()
        state = list(itertools.chain(*(state_tensors(o, parameters_of(o)) for o in optimizers)))
        return Census(
            total(tensor for each in found if each.kind != "trained" for tensor in each.holders),
            total(tensor for each in found if each.kind == "trained" for tensor in each.holders),
            total(state),
            total(each for each in state if (w := _C.Weight.of(each)) and w.place() == "at home"),
        )
