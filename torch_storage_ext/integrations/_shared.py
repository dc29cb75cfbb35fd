"""What the callbacks have in common: their argument, their metrics and their advice."""

import logging

from torch import nn

from torch_storage_ext._torch.modules import is_checkpoint_wrapper
from torch_storage_ext.offload import ActivationOffloader, MemoryBudget, StepReport
from torch_storage_ext.offload._arguments import format_bytes

Budget = MemoryBudget | ActivationOffloader
BudgetOrLimit = Budget | int | float | str | None

_METRICS = ("peak_bytes", "kept_bytes", "offloaded_bytes", "recomputed_bytes")
logger = logging.getLogger("torch_storage_ext.integrations")


def as_budget(budget: BudgetOrLimit) -> Budget:
    return budget if isinstance(budget, Budget) else MemoryBudget(budget)


def last_step_metrics(budget: Budget) -> dict[str, int]:
    report = _last_report(budget)
    return {f"memory/{name}": getattr(report, name) for name in _METRICS} if report else {}


class CheckpointingAdvice:
    """Says once that checkpointing is on, if a step has shown that the limit has room to spare.

    Checkpointing runs every layer twice, while a budget recomputes only what the limit calls for.
    Under a tight limit, or beside an offloader, it does lower the peak, and nothing is said.
    """

    def __init__(self) -> None:
        self._is_settled = False
        self._moved_bytes: int | None = None

    def consider(self, budget: Budget, model: nn.Module) -> None:
        """Call it after each step."""
        if self._is_settled or not isinstance(budget, MemoryBudget):
            return
        # Wait for a step in which nothing had to leave. The totals are far cheaper than a report.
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
