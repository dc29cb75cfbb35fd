"""The ways of training that can be compared."""

from typing import Any, NamedTuple

import torch

import torch_storage_ext as tse


class Mode(NamedTuple):
    """One way of training.

    Attributes:
        name: Its row in a table.
        checkpointing: Whether each layer is checkpointed.
        settings: Keyword arguments for the offloader or the budget. None if it uses neither.
        share: A budget's limit, as a share of plain training's peak. Both are measured above the
            loaded model. None if the mode is not a budget.
    """

    name: str
    checkpointing: bool = False
    settings: dict[str, Any] | None = None
    share: float | None = None

    def hooks(self, limit_bytes: int | None) -> tse.ActivationOffloader | tse.MemoryBudget | None:
        if self.settings is None:
            return None
        if self.share is not None:
            return tse.MemoryBudget(limit_bytes, **self.settings)
        # These models train on the CPU. On a machine with an accelerator, an offloader sends the
        # CPU's activations to the disk only if it is given `host_bytes` or a directory.
        host_bytes = 0 if torch.accelerator.is_available() else None
        return tse.ActivationOffloader(host_bytes=host_bytes, **self.settings)


def budget_mode(share: float, *, offload: bool = True, checkpointing: bool = True) -> Mode:
    name = f"budget {share:.2f}x"
    name += ", offload=False" * (not offload) + ", checkpointing off" * (not checkpointing)
    return Mode(name, checkpointing, {"offload": offload}, share)


# No storage is this large, so such an offloader does nothing but turn on the block pool.
_POOL_ALONE = {"min_bytes": 1 << 50}

PLAIN = Mode("plain")
# Much of checkpointing's peak is freed memory that malloc keeps. The third baseline gives
# checkpointing the allocator that our modes use, so it is the fair one to compare them with.
BASELINES = [
    PLAIN,
    Mode("checkpointing", checkpointing=True),
    Mode("block pool + checkpointing", checkpointing=True, settings=_POOL_ALONE),
]
MODES = {
    mode.name: mode
    for mode in [
        *BASELINES,
        Mode("offloading", settings={}),
        Mode("block pool alone", settings=_POOL_ALONE),
        Mode("offloading, no pool", settings={"block_pool": False}),
        Mode("offloading + checkpointing", checkpointing=True, settings={}),
    ]
}
