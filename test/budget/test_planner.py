"""The planner by itself. It is compiled without torch, and drives toy_device.cpp."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest

from torch_storage_ext._build import compiler_command, source_dir

ENGINE = source_dir() / "offload"
MB = 10**6
PLAIN_PEAK = 37 * MB  # Of a step whose records take 1 MB each.
CHEAP, DEAR, OPAQUE = range(3)
# In seconds for each byte. An op takes 1 ms, so the first link hides every copy.
FAST, SLOW = 1e-10, 1e-7
STEP = MB, 0


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    program = tmp_path_factory.mktemp("planner") / "toy_device"
    sources = [Path(__file__).with_name("toy_device.cpp"), *(ENGINE / "plan").glob("*.cpp")]
    flags = ["-std=c++17", f"-I{ENGINE.parent}", "-o", program]
    subprocess.run([*compiler_command(), *flags, *sources], check=True)

    def run(steps, limit, link=FAST, offload=True):
        output = subprocess.check_output(
            [program, str(int(limit)), str(link), str(int(offload))],
            input="\n".join(f"{size} {spike}" for size, spike in steps),
            text=True,
        )
        return [json.loads(line) for line in output.splitlines()]

    return run


def evicted(step):
    return sum(step["dropped"]) + sum(step["copied"])


def test_nothing_leaves_while_room_is_ample_even_in_a_first_or_a_larger_step(train):
    steps = train([STEP, STEP, (3 * MB, 0)], limit=13 * PLAIN_PEAK)
    assert [evicted(step) for step in steps] == [0, 0, 0]
    assert [step["peak"] for step in steps] == [PLAIN_PEAK, PLAIN_PEAK, 3 * PLAIN_PEAK]


def test_a_step_that_just_fits_keeps_everything_once_it_is_known(train):
    first, _, third = train([STEP] * 3, limit=1.1 * PLAIN_PEAK)
    assert evicted(first) > 0
    assert evicted(third) == 0


@pytest.mark.parametrize("seed", range(20))
def test_the_limit_holds_whatever_the_sizes_and_the_link(seed, train):
    choose = random.Random(seed)
    sizes = [(choose.randint(MB // 4, MB), 0) for _ in range(8)]
    limit = choose.uniform(0.15, 1) * PLAIN_PEAK
    steps = train(sizes, limit, link=10 ** choose.uniform(-11, -7))
    assert max(step["peak"] for step in steps) <= limit


def test_the_cheapest_records_are_dropped_first(train):
    step = train([STEP] * 3, limit=0.85 * PLAIN_PEAK, offload=False)[-1]
    assert step["dropped"][CHEAP] == evicted(step) > 0


def test_a_fast_link_is_used_and_a_slow_one_is_not(train):
    fast, slow = (train([STEP] * 3, 0.5 * PLAIN_PEAK, link)[-1] for link in (FAST, SLOW))
    assert fast["dropped"][DEAR] == 0
    assert sum(fast["copied"]) > 0.9 * evicted(fast)
    assert slow["dropped"][CHEAP] > 0
    assert slow["dropped"][DEAR] > 0
    assert slow["copied"] == [0, 0, 0]


def test_what_cannot_be_rebuilt_is_copied_when_dropping_is_not_enough(train):
    step = train([STEP] * 3, limit=0.2 * PLAIN_PEAK, link=SLOW)[-1]
    assert step["dropped"][OPAQUE] == 0
    assert step["copied"][OPAQUE] == sum(step["copied"]) > 0


@pytest.mark.parametrize("link", [FAST, SLOW])
def test_more_memory_never_evicts_more(link, train):
    limits = [share / 20 * PLAIN_PEAK for share in range(4, 24)]
    counts = [evicted(train([STEP] * 3, limit, link)[-1]) for limit in limits]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[-1] == 0


def test_a_spike_is_planned_for_and_then_forgotten(train):
    limit, spike = 0.8 * PLAIN_PEAK, (MB, 15 * MB)
    steps = train([STEP] * 3 + [spike] * 2 + [STEP] * 130, limit, SLOW)
    assert steps[4]["peak"] <= limit < steps[3]["peak"]
    assert steps[-1] == steps[2]


def test_includes_run_one_way_and_the_planner_has_none_of_torch():
    order = [
        "plan",
        "base",
        "torch",
        "core",
        "cpu",
        "observe",
        "tiers",
        "rebuild",
        "weights",
        "report",
        "engine",
    ]
    assert sorted(order) == sorted(folder.name for folder in ENGINE.iterdir())
    for path in ENGINE.glob("*/*"):
        included = set(re.findall(r'#include "offload/(\w+)/', path.read_text()))
        assert included <= set(order[: order.index(path.parent.name) + 1]), path
