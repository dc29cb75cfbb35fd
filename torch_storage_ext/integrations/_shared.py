"""What the callbacks have in common."""

import logging

from torch import nn

from torch_storage_ext import _C
from torch_storage_ext._torch.modules import is_checkpoint_wrapper
from torch_storage_ext.offload import ActivationOffloader, MemoryBudget, StepReport
from torch_storage_ext.offload._arguments import format_bytes

Budget = MemoryBudget | ActivationOffloader
BudgetOrLimit = Budget | int | float | str | None

_METRICS = ("peak_bytes", "kept_bytes", "offloaded_bytes", "recomputed_bytes")
logger = logging.getLogger("torch_storage_ext.integrations")


class BudgetCallback:
    """The part of a callback that does not depend on the trainer."""

    def __init__(self, budget: BudgetOrLimit = None) -> None:
        self.budget = budget if isinstance(budget, Budget) else MemoryBudget(budget)
        self._advice = CheckpointingAdvice()
        self._block: _C.Block | None = None

    def _new_block(self) -> _C.Block:
        """A native block, which Ctrl-C cannot leave half open or half closed."""
        self._block = _C.Block(self.budget)
        return self._block

    def _close_block(self) -> None:
        if self._block is not None:
            self._block.close()
            self._block = None

    def _last_step_metrics(self) -> dict[str, int]:
        report = _last_report(self.budget)
        return {f"memory/{name}": getattr(report, name) for name in _METRICS} if report else {}


class CheckpointingAdvice:
    """Says once that checkpointing is on, if a step has shown that the limit has room to spare.

    Checkpointing runs every layer twice, while a budget recomputes only what the limit calls for.
    Under a tight limit or with an offloader, checkpointing does lower the peak, so nothing is said.
    """

    def __init__(self) -> None:
        self._is_settled = False
        self._moved_bytes: int | None = None

    def consider(self, budget: Budget, model: nn.Module) -> None:
        """Logs the advice if it applies. Call this after each step."""
        if self._is_settled or not isinstance(budget, MemoryBudget):
            return
        # Wait for a step that offloaded and recomputed nothing. The running totals show that, and
        # are far cheaper to read than a report.
        before = self._moved_bytes
        self._moved_bytes = budget.stats.bytes_offloaded + budget.stats.bytes_recomputed
        if self._moved_bytes != before or not (report := _last_report(budget)):
            return
        self._is_settled = True
        settings = budget._arguments
        has_room = settings["limit"] is None or report.plain_peak_bytes <= settings["limit"]
        can_take_over = settings["recompute"] and settings["offload"]
        if has_room and can_take_over and any(map(_is_checkpointed, model.modules())):
            logger.warning(
                "Activation checkpointing is on, so layers run twice, although the step peaked at "
                "%s and had room to spare. Turn it off, and the MemoryBudget will recompute or "
                "offload only as much as its limit calls for. TRL turns it on by default.",
                format_bytes(report.peak_bytes),
            )


def _last_report(budget: Budget) -> StepReport | None:
    try:
        return budget.report()
    except RuntimeError:  # No backward pass has finished yet.
        return None


def _is_checkpointed(module: nn.Module) -> bool:
    # transformers and diffusers set this flag on the modules that checkpoint.
    return bool(getattr(module, "gradient_checkpointing", False)) or is_checkpoint_wrapper(module)
