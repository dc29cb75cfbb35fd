"""What torch.distributed does to a wrapper subclass, seen from inside `__torch_dispatch__`."""

import sys
import traceback
from typing import Any

import torch
import torch.distributed

from torch_storage_ext._torch import callers

_dist: Any = torch.distributed
_aten = torch.ops.aten

# Autograd makes a parameter's `.grad` with one of these.
OPS_THAT_STORE_A_GRADIENT = {
    _aten.detach.default,
    _aten.clone.default,
    _aten.new_empty_strided.default,
    _aten.add.Tensor,
}
# The functions in `_SHARDERS` cut a parameter up, or allocate its shard, with one of these.
OPS_THAT_SHARD = {_aten.split, _aten.split_with_sizes, _aten.slice, _aten.new_zeros, _aten.cat}
# From the name of a function in torch to the public name by which the user knows it.
_SHARDERS = {
    "_init_sharded_param": "fully_shard",
    "flatten_tensors": "FullyShardedDataParallel",
    "distribute_tensor": "distribute_tensor",
}
# These take a tensor for a wrapper if its address is 0.
_STAGERS = {
    ("torch.distributed.checkpoint._state_dict_stager", "_offload_tensor"),
    ("torch.distributed._state_dict_utils", "tensor_func"),
}


def is_storing_a_gradient() -> bool:
    """Whether autograd is accumulating into a leaf's `.grad`, in a program with a process group."""
    if not (_dist.is_available() and _dist.is_initialized()):
        return False
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def sharder_in_progress() -> str | None:
    """The public name of the torch function that is sharding a parameter on this thread, if any.

    Those functions use ordinary ops and ask a subclass nothing first, so only the stack can tell.
    """
    if _dist.is_available() and _dist.is_initialized():
        for frame, _ in traceback.walk_stack(sys._getframe()):
            sharder = _SHARDERS.get(frame.f_code.co_name)
            if sharder and frame.f_globals["__name__"].startswith("torch.distributed."):
                return sharder
    return None


def is_called_by_stager() -> bool:
    """Whether our caller, directly, is the part of `async_save` that copies a state dict."""
    return callers.outside_caller() in _STAGERS


def is_collective(func: Any) -> bool:
    return func.namespace in ("c10d", "_c10d_functional")


def is_broadcast(func: Any) -> bool:
    """Whether `func` is the op behind `torch.distributed.broadcast`."""
    return bool(func.name() == "c10d::broadcast_")


def wait(boxed_work: Any) -> None:
    work = _dist.Work.unbox(boxed_work)
    if work is not None:  # A backend may return none for a call that is not asynchronous.
        work.wait()


def ranks_agree(message: bytes, boxed_group: Any, device: torch.device) -> bool:
    """Whether all ranks passed the same message. Each gets the same answer."""
    own = torch.tensor(list(message), dtype=torch.int32, device=device)
    extremes = torch.stack([own, -own])
    _dist.all_reduce(extremes, _dist.ReduceOp.MAX, _dist.ProcessGroup.unbox(boxed_group))
    return torch.equal(extremes[0], -extremes[1])
