"""Helpers for the tests of recomputation."""

import pytest
import torch

import torch_storage_ext as tse
from offload_support import Plain, assert_identical, leaf

REPLAYS_OPS = torch.__version__ >= "2.13"
needs_replay = pytest.mark.skipif(
    not REPLAYS_OPS, reason="replay and the write barrier need torch 2.13"
)


def dropping_budget(device, **settings):
    """Drops all that it can. It has seen a save, so it records even the first op of a block."""
    budget = tse.MemoryBudget(0, **{"offload": False, "min_bytes": 0, **settings})
    with torch.random.fork_rng(devices=[]), budget:
        loss = leaf(device, 4).sin().sum()
    loss.backward()
    return budget


def results_of(program, context):
    torch.manual_seed(0)
    return [tensor.detach().cpu() for tensor in program(context)]


def assert_recomputed_as_plain(program, device, at_least_bytes=1):
    """Runs `program(context)` both ways from one seed. Something must really be recomputed."""
    budget = dropping_budget(device)
    expected = results_of(program, Plain())
    assert expected, "the program returned nothing to compare"
    assert_identical(results_of(program, budget), expected)
    assert budget.stats.bytes_recomputed >= at_least_bytes * REPLAYS_OPS
    return budget


def anchor(x):
    """An activation that no recipe gives. Once it is saved, it stays for others to rest on."""
    return x.cumsum(-1)


def finish(*tensors):
    """Saves each tensor, and gives a loss that depends on every bit of it."""
    return sum(tensor.sin().sum() for tensor in tensors)


class Counted:
    """A function that counts its runs."""

    def __init__(self, function):
        self.function, self.runs = function, 0

    def __call__(self, *args):
        self.runs += 1
        return self.function(*args)


def generators(device):
    return [torch.get_rng_state(), torch.rand(4, device=device)]


def assert_same_at_every_limit(program, device):
    """Each budget runs twice, because its first step differs from the later ones."""

    def with_generators(context):
        return [*program(context), *generators(device)]

    expected = results_of(with_generators, Plain())
    for limit, offload in [(None, True), (0, True), (0, False)]:
        budget = tse.MemoryBudget(limit, offload=offload, min_bytes=0)
        for _ in range(2):
            assert_identical(results_of(with_generators, budget), expected)
