"""What `manage_model=True` does to a transformers trainer. See Note [Reaching the trainer]."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from torch_storage_ext.integrations._shared import refuse_sharding
from torch_storage_ext.integrations._trainer import is_wrapped, wrap
from torch_storage_ext.offload import MemoryBudget


def manage_trainer(trainer: Trainer, budget: MemoryBudget, callback: TrainerCallback) -> None:
    """No event comes before a checkpoint's optimizer state is loaded, so the wrapper lasts."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise refuse_sharding()

    def manage() -> None:
        model: Any = trainer.model
        # The trainer leaves some models where they were loaded, such as those of bitsandbytes.
        is_unplaced = all(parameter.is_cpu for parameter in model.parameters())
        budget.manage(model, trainer.optimizer, device=trainer.args.device if is_unplaced else None)

    def create_optimizer(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        optimizer = create(*args, **kwargs)
        manage()
        return optimizer

    manage()
    if not is_wrapped(trainer, "create_optimizer", callback):
        wrap(trainer, "create_optimizer", create_optimizer, callback)
