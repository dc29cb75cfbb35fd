"""What the tests of both callbacks ask."""

import contextlib

import pytest
import torch

import torch_storage_ext as tse

METRICS = ("peak_bytes", "kept_bytes", "offloaded_bytes", "recomputed_bytes")


def lean_budget(directory):
    """The models here are tiny, so it must move small storages too."""
    return tse.MemoryBudget(0, min_bytes=1024, directory=directory)


def moved_bytes(budget):
    return budget.stats.bytes_offloaded + budget.stats.bytes_recomputed


def hooks_are_on():
    """Whether this thread has any saved-tensor hooks."""
    with contextlib.suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        return False
    return True


def assert_nothing_is_left(budget, model):
    assert not hooks_are_on()
    for each in model.modules():  # transformers leaves a hook of its own when it checkpoints.
        hooks = [*each._forward_pre_hooks.values(), *each._forward_hooks.values()]
        assert all(hook.__module__.startswith("transformers") for hook in hooks)
    with pytest.raises(RuntimeError, match="not inside the block"):
        budget.paused().__exit__(None, None, None)
