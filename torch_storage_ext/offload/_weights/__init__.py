"""`MemoryBudget.manage`: which storages become weights, and where they lie between steps.

See Note [A weight that is away] in csrc/offload/weights/weight.h.
"""

from torch_storage_ext.offload._weights.manager import Manager
from torch_storage_ext.offload._weights.roster import Roster

__all__ = ["Manager", "Roster"]
