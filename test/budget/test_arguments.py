"""What a limit may look like, and what the machine can give when there is none."""

import copy
import pickle

import pytest
import torch

import torch_storage_ext as tse
from offload_support import chain, leaf
from torch_storage_ext.offload import _machine
from torch_storage_ext.offload._arguments import parse_limit

GIB = 2**30


@pytest.mark.parametrize(
    ("limit", "nbytes"),
    [
        ("20GiB", 20 * GIB),
        ("1.5 GB", 1_500_000_000),
        (" 512 mib\n", 512 << 20),
        ("1\N{NO-BREAK SPACE}TiB", 1024 * GIB),
        (".5kB", 500),
        ("4096", 4096),
        ("0", 0),
        (2e9, 2_000_000_000),
        (12345, 12345),
        (None, None),
    ],
)
def test_limit_is_read_as_bytes(limit, nbytes):
    assert parse_limit(limit) == nbytes


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        *(
            (text, ValueError)
            for text in ("20GIGS", "20G", "-1GB", "1,5GB", "", "GiB", "0.5", "80%")
        ),
        *((number, ValueError) for number in (-1, 0.8, float("nan"), float("inf"))),
        *((other, TypeError) for other in (True, [1], b"1GB")),
    ],
)
def test_bad_limit_fails_at_construction_with_the_allowed_forms(limit, error):
    with pytest.raises(
        error, match=r'limit must be a whole number of bytes, text such as "20GiB"'
    ) as caught:
        tse.MemoryBudget(limit)
    assert str(caught.value).endswith(f"not {limit!r}")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"recompute": "no"}, TypeError, "recompute must be True or False, not 'no'"),
        ({"offload": 0}, TypeError, "offload must be True or False"),
        ({"min_bytes": -1}, ValueError, "min_bytes must be a whole number, at least 0"),
        ({"host_bytes": "1GB"}, TypeError, "host_bytes must be a whole number"),
        ({"directory": "/no/such/place"}, FileNotFoundError, "spill files.*/no/such/place"),
    ],
)
def test_other_bad_argument_fails_at_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        tse.MemoryBudget("1GiB", **arguments)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_module_that_holds_a_budget_can_be_copied(duplicate):
    module = torch.nn.Identity()
    module.budget = tse.MemoryBudget(0, offload=False, min_bytes=0)
    budget = duplicate(module).budget
    with budget:
        loss = chain(leaf("cpu", 1024), 8)
    loss.backward()
    assert budget.stats.bytes_recomputed > 0 == budget.stats.bytes_offloaded
    assert module.budget.stats == tse.OffloadStats()


@pytest.mark.parametrize(
    ("groups", "files", "available"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "5"}, 8 * GIB),
        (
            "0::/job/task",
            {
                "job/memory.max": 4 * GIB,
                "job/memory.current": 3 * GIB,
                "job/memory.stat": f"anon 7\ninactive_file {GIB}",
                "job/task/memory.max": "max",
            },
            2 * GIB,
        ),
        (
            "5:cpu:/x\n4:memory:/hidden/from/the/container",
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": GIB,
                "memory/memory.stat": "total_inactive_file 0",
            },
            3 * GIB,
        ),
    ],
)
def test_host_gives_the_least_of_the_machine_and_its_cgroups(
    groups, files, available, tmp_path, monkeypatch
):
    meminfo = f"MemTotal: {16 << 20} kB\nMemAvailable: {8 << 20} kB"
    for name, text in {"meminfo": meminfo, "self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(_machine, "_PROC", tmp_path)
    monkeypatch.setattr(_machine, "_CGROUP_ROOT", tmp_path)
    assert _machine.available_host_bytes() == available
