"""An optimizer's state does not settle in the segments that activations have left."""

import pytest
import torch

import sim_device
import torch_storage_ext as tse

WEIGHT_BYTES = 20 << 20  # From this size, a tensor that finds no hole gets a segment of its own.


def accumulate(weight, budget, steps=1):
    """Leaves cached segments that hold one tensor of the weight's size, but not two."""
    for _ in range(steps):
        with budget:
            loss = torch.cat([weight, weight[: len(weight) // 2]]).sin().sin().sin().sum()
        loss.backward()


def stranded_bytes(device):
    return torch.get_device_module(device).memory_stats()["inactive_split_bytes.all.current"]


@pytest.fixture
def weight(accelerator):
    sim_device.free_leftovers()
    weight = torch.ones(WEIGHT_BYTES // 4, device=accelerator, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    return weight


@pytest.mark.parametrize("steps", [1, 5])
def test_the_state_strands_nothing_however_many_steps_come_first(steps, weight, accelerator):
    optimizer = torch.optim.AdamW([weight])
    accumulate(weight, tse.MemoryBudget("1GiB"), steps)
    before = stranded_bytes(accelerator)
    optimizer.step()
    assert stranded_bytes(accelerator) - before < WEIGHT_BYTES / 4


@pytest.mark.parametrize(("is_reused", "most_releases"), [(True, 1), (False, 2)])
def test_later_updates_keep_the_cache(is_reused, most_releases, weight, accelerator):
    optimizer, reused, kept = torch.optim.SGD([weight]), tse.MemoryBudget("2GiB"), []
    for _ in range(4):
        accumulate(weight, reused if is_reused else tse.MemoryBudget("2GiB"))
        before = torch.get_device_module(accelerator).memory_reserved()
        optimizer.step()
        kept.append(torch.get_device_module(accelerator).memory_reserved() == before)
    assert all(kept[most_releases:])


def test_a_compiled_update_releases_the_cache_and_is_still_one_graph(weight, accelerator):
    optimizer, graphs = torch.optim.SGD([weight], lr=1), []
    update = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    accumulate(weight, tse.MemoryBudget("3GiB"))
    expected = (weight - weight.grad).detach().cpu()
    before = torch.get_device_module(accelerator).memory_reserved()
    update()
    assert torch.get_device_module(accelerator).memory_reserved() < before
    assert torch.equal(weight.cpu(), expected)
    assert len(graphs) == 1
