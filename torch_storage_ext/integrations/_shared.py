"""What the callbacks have in common."""

import logging
from collections.abc import Iterable

from torch import nn

from torch_storage_ext import _C
from torch_storage_ext.offload import ActivationOffloader, MemoryBudget
from torch_storage_ext.offload._arguments import flag
from torch_storage_ext.offload._limits import OtherWork

Budget = MemoryBudget | ActivationOffloader
BudgetOrLimit = Budget | int | float | str | None

_METRICS = ("peak_bytes", "kept_bytes", "offloaded_bytes", "recomputed_bytes")
logger = logging.getLogger("torch_storage_ext.integrations")


class BudgetCallback:
    """The part of a callback that does not depend on the trainer."""

    def __init__(self, budget: BudgetOrLimit = None, *, manage_model: bool = False) -> None:
        self.budget = budget if isinstance(budget, Budget) else MemoryBudget(budget)
        self._block: _C.Block | None = None
        self._other_work: OtherWork | None = None
        self._managing: MemoryBudget | None = None  # The budget, if it is to manage the model.
        if flag("manage_model", manage_model):
            if not isinstance(self.budget, MemoryBudget):
                raise ValueError(
                    "manage_model=True needs a limit or a MemoryBudget, because an "
                    "ActivationOffloader moves only activations."
                )
            self._managing = self.budget

    def _new_block(self) -> _C.Block:
        """A native block, which Ctrl-C cannot leave half open or half closed."""
        self._block = _C.Block(self.budget)
        return self._block

    def _close_block(self) -> None:
        if self._block is not None:
            self._block.close()
            self._block = None

    def _introduce(self, model: nn.Module, optimizers: Iterable[object]) -> None:
        """The report can then tell the weights from the optimizer's state."""
        if isinstance(self.budget, MemoryBudget):
            self.budget._limit.job.add(model, optimizers)

    def _begin_other_work(self, name: str, model: nn.Module) -> None:
        budget, parameter = self.budget, next(model.parameters(), None)
        if isinstance(budget, MemoryBudget) and parameter is not None:
            is_managed = self._managing is not None
            self._other_work = OtherWork(
                name, budget._limit, budget._engine, parameter.device, is_managed=is_managed
            )

    def _end_other_work(self) -> None:
        work, self._other_work = self._other_work, None
        if work is not None:
            work.end()

    def _last_step_metrics(self) -> dict[str, int]:
        report = self.budget._last_figures()
        return {f"memory/{name}": getattr(report, name) for name in _METRICS} if report else {}


def refuse_sharding() -> ValueError:
    return ValueError(
        "manage_model=True cannot be used with FSDP or DeepSpeed, which move the weights "
        "themselves. Use their own offloading, or DistributedDataParallel."
    )
