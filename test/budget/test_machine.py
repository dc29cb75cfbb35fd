"""What the machine can give, and how its processes share that."""

import os
import subprocess
import sys

import pytest
import torch

import torch_storage_ext as tse
from offload_support import chain, leaf
from support import ROOT, run_code
from torch_storage_ext.offload import _machine, _ranks, _setup

GIB = 2**30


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
            "0::/",
            {
                "memory.max": 6 * GIB,
                "memory.high": 4 * GIB,
                "memory.current": 4 * GIB,
                "memory.stat": f"active_file {2 * GIB}\ninactive_file {GIB}",
            },
            3 * GIB,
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


def limit_in_force(budget, steps=1):
    for _ in range(steps):
        with budget:
            loss = chain(leaf("cpu", 1024), 2)
        loss.backward()
    return budget.report().limit_bytes


@pytest.fixture
def roster(tmp_path, monkeypatch):
    """A machine with 1,000 GiB free, on which the other tests' processes do not count."""
    for module in (_machine, _setup):
        monkeypatch.setattr(module, "available_host_bytes", lambda: 1000 * GIB)
    monkeypatch.setattr(_ranks, "_ROSTER", str(tmp_path / "ranks"))
    monkeypatch.setattr(_ranks, "_count", _ranks._count.__wrapped__)
    descriptor = _ranks._take_a_seat.__wrapped__(0)
    monkeypatch.setattr(_ranks, "_take_a_seat", lambda pid: descriptor)
    yield _ranks._ROSTER
    os.close(descriptor)


@pytest.mark.parametrize(("limit", "gib"), [(None, 900), ("80%", 800), ("950GiB", 950)])
def test_limit_in_force_on_the_cpu(limit, gib, roster):
    assert limit_in_force(tse.MemoryBudget(limit)) == pytest.approx(gib * GIB, rel=0.01)


def test_limit_above_what_there_is_warns_once_at_the_users_line(roster):
    with pytest.warns(RuntimeWarning, match="limit is 5,000.00 GiB.*can have only 1,00") as caught:
        assert limit_in_force(tse.MemoryBudget("5000GiB"), steps=3) < 1000 * GIB
    assert [warning.filename for warning in caught] == [__file__]


def test_machine_is_not_asked_at_every_step(monkeypatch):
    asked = []
    monkeypatch.setattr(_machine, "available_host_bytes", lambda: asked.append(1) or GIB)
    monkeypatch.setattr(_machine.time, "monotonic", lambda: 0)
    limit_in_force(tse.MemoryBudget(), steps=5)
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"LOCAL_SIZE": "8"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x16),4"}, 8),
        ({"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "8"}, 8),
        ({"MASTER_ADDR": "node-1", "WORLD_SIZE": "512"}, 1),
        ({"LOCAL_WORLD_SIZE": ""}, 1),
    ],
)
def test_ranks_that_a_launcher_names_share_the_ram(variables, ranks, roster, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert limit_in_force(tse.MemoryBudget()) == pytest.approx(900 * GIB / ranks, rel=0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_rank_that_no_launcher_names_counts_for_as_long_as_it_lives(roster):
    code = f"""if True:
        import torch, torch_storage_ext as tse
        tse.offload._ranks._ROSTER = {roster!r}
        with tse.MemoryBudget():
            torch.ones(4, requires_grad=True).sin()
        print("training", flush=True)
        input()
    """
    setup = _setup.EngineSetup(0, None, None, serves_cpu=False, block_pool=False)
    assert setup.host_limit_bytes() == 500 * GIB
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as other:
        assert other.stdout.readline() == "training\n"
        assert setup.host_limit_bytes() == 250 * GIB
        assert limit_in_force(tse.MemoryBudget()) == pytest.approx(450 * GIB, rel=0.02)
        other.kill()
    assert setup.host_limit_bytes() == 500 * GIB


def test_mps_offloads_to_disk_with_no_pinning_and_no_stream(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    setup = _setup.EngineSetup(0, None, None, serves_cpu=False, block_pool=False)
    assert (setup.host_limit_bytes(), setup.pin_memory, setup.use_streams) == (0, False, False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("kib", "settings"), [(96, ""), (48, "min_bytes=16 << 10")])
def test_limit_holds_for_many_small_activations(kib, settings):
    run_code(
        f"""
        import torch, torch_storage_ext as tse

        def resident(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0]) * 1024

        def train(context, blocks):
            with context:
                hidden = x
                for _ in range(blocks):
                    hidden = hidden + layer(hidden).tanh()
                loss = hidden.sum()
            loss.backward()

        layer, x = torch.nn.Linear(64, 64), torch.randn({kib} * 4, 64)
        train(tse.MemoryBudget(0, {settings}), 4)
        limit = resident("VmRSS:") + (40 << 20)
        budget = tse.MemoryBudget(limit, {settings})
        open("/proc/self/clear_refs", "w").write("5")
        for _ in range(3):
            train(budget, 400 * 96 // {kib})
        assert resident("VmHWM:") <= limit, (resident("VmHWM:") - limit) / 2**20
        """
    )
