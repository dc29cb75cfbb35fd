"""Lets a compiled graph run a seeded op again, as it does for a checkpoint that it has traced.

torch has two operators for that, and each knows a fixed list of devices. Attention needs them too,
as it is tagged as seeded.
"""

import torch
from torch._prims import rng_prims
from torch.utils._pytree import tree_leaves


def _run_and_save_state(op, *args, **kwargs):
    return torch.sim.get_rng_state(), op(*args, **kwargs)


def _run_with_state(state, op, *args, **kwargs):
    current = torch.sim.get_rng_state()
    torch.sim.set_rng_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        torch.sim.set_rng_state(current)


def _extend(operator, on_sim):
    key = torch._C.DispatchKey.BackendSelect
    elsewhere = operator.py_kernels.pop(key)

    @operator.py_impl(key)
    def select(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        devices = [x.device if isinstance(x, torch.Tensor) else x for x in leaves]
        is_sim = any(isinstance(x, torch.device) and x.type == "sim" for x in devices)
        return (on_sim if is_sim else elsewhere)(*args, **kwargs)


def register():
    _extend(rng_prims.run_and_save_rng_state, _run_and_save_state)
    _extend(rng_prims.run_with_rng_state, _run_with_state)
