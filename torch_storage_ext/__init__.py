"""Train PyTorch models within a memory limit, and work safely with tensors' storages.

Start with `MemoryBudget`. The trainers' callbacks are in `torch_storage_ext.integrations`, and the
checks for tensor subclasses and leaks are in `torch_storage_ext.testing`.
"""

from torch_storage_ext.identity import StorageContext, alias_groups, shares_memory
from torch_storage_ext.offload import ActivationOffloader, MemoryBudget, OffloadStats, StepReport
from torch_storage_ext.storage import (
    const_data_ptr,
    data_ptr,
    pointer_table,
    storage_id,
    storage_use_count,
    unsafe_set_storage_,
)
from torch_storage_ext.subclass import (
    Patch,
    WrapperTensor,
    flatten_state_dict,
    make_wrapper_subclass,
    patch_torch,
    return_and_correct_aliasing,
    unflatten_state_dict,
)

__version__ = "0.1.0"

__all__ = [
    "ActivationOffloader",
    "MemoryBudget",
    "OffloadStats",
    "Patch",
    "StepReport",
    "StorageContext",
    "WrapperTensor",
    "alias_groups",
    "const_data_ptr",
    "data_ptr",
    "flatten_state_dict",
    "make_wrapper_subclass",
    "patch_torch",
    "pointer_table",
    "return_and_correct_aliasing",
    "shares_memory",
    "storage_id",
    "storage_use_count",
    "unflatten_state_dict",
    "unsafe_set_storage_",
]
