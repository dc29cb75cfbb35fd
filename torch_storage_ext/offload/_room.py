"""How much room the open `MemoryBudget` has, for code that can size its work to that."""

import torch

from torch_storage_ext import _C
from torch_storage_ext._torch.dynamo import outside_dynamo


@outside_dynamo
def spare_bytes(device: torch.device) -> int | None:
    """How many more bytes may be allocated on `device` now, or None outside any budget.

    The budget is the innermost one whose block this thread is in. It may evict activations to make
    some room.
    """
    return _C.spare_bytes(device)
