"""The planner by itself. It is compiled without torch, and drives the two toy devices beside this.

Each class tests one of Note [The planner's rules].
"""

import json
import random
import re
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from torch_storage_ext._build import compiler_command, source_dir

ENGINE = source_dir() / "offload"
MB = 10**6
PLAIN_PEAK = 37 * MB  # Of a step whose records take 1 MB each.
CHECKPOINTED_PEAK = 15 * MB
# In seconds for each byte. An op takes 1 ms, so the first link hides every copy.
FAST, SLOW = 1e-10, 1e-7
AMPLE, FITTING, SHORT, WAITING = range(4)


class Step(NamedTuple):
    record_bytes: int = MB
    loss_bytes: int = 0
    fails: bool = False
    last_bytes: int = 0


STEP = Step()


def build_toy(name, folder):
    """Returns a function that runs it."""
    program = folder / name
    unit = program.with_suffix(".cpp")
    sources = [Path(__file__).with_name(unit.name), *(ENGINE / "plan").glob("*.cpp")]
    unit.write_text("".join(f'#include "{each}"\n' for each in sources))
    flags = ["-std=c++17", f"-I{ENGINE.parent}", "-o", program]
    subprocess.run([*compiler_command(), *flags, unit], check=True)

    def run(steps, *arguments):
        output = subprocess.check_output(
            [program, *(str(float(each)) for each in arguments)],
            input="\n".join(" ".join(str(int(each)) for each in step) for step in steps),
            text=True,
        )
        return [Counter(json.loads(f"{{{line}}}")) for line in output.splitlines()]

    return run


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    toy = build_toy("toy_device", tmp_path_factory.mktemp("planner"))

    def run(
        steps, limit=-1, link=FAST, *, card=1e15, offload=True, regions=False, cpu=False, base=0
    ):
        return toy(steps, limit, card, link, offload, regions, cpu, base)

    return run


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    """Four steps over 20 MB of weights."""
    toy = build_toy("toy_weights", tmp_path_factory.mktemp("planner"))

    def run(limit, link=FAST, *, loss_bytes=0, written=False):
        return toy([[loss_bytes]] * 4, limit, link, written)

    return run


def total(step, verb):
    return sum(count for name, count in step.items() if name.startswith(verb))


def evicted(step):
    return total(step, "dropped") + total(step, "copied")


class TestFreeingWhatCostsLeast:
    def test_the_cheapest_records_are_dropped_first(self, train):
        step = train([STEP] * 3, 0.85 * PLAIN_PEAK, offload=False)[-1]
        assert step["dropped cheap"] == evicted(step) > 0

    def test_a_slow_link_is_not_waited_for(self, train):
        step = train([STEP] * 3, 0.5 * PLAIN_PEAK, SLOW)[-1]
        assert step["dropped cheap"] > 0
        assert step["dropped dear"] > 0
        assert total(step, "copied") == step["waited"] == 0

    def test_regions_go_before_anything_that_checkpointing_keeps(self, train):
        step = train([STEP] * 3, CHECKPOINTED_PEAK + MB, SLOW, regions=True)[-1]
        assert step["dropped region"] == evicted(step) >= 10

    @pytest.mark.parametrize("regions", [False, True])
    @pytest.mark.parametrize("link", [FAST, SLOW])
    def test_more_memory_never_evicts_more(self, link, regions, train):
        limits = [share / 20 * PLAIN_PEAK for share in range(4, 24)]
        kept = [train([STEP] * 3, limit, link, regions=regions)[-1] for limit in limits]
        counts = [evicted(step) + step["dropped region"] for step in kept]  # It has two records.
        assert counts == sorted(counts, reverse=True)
        assert counts[0] > counts[-1] == 0

    def test_the_card_never_holds_what_a_large_loss_would_push_out(self, train):
        step = train([Step(loss_bytes=20 * MB)] * 3, link=SLOW, card=50 * MB, regions=True)[-1]
        assert step["forward peak"] <= step["kept"] + 3 * MB < PLAIN_PEAK - 5 * MB

    def test_a_spike_is_planned_for_and_then_forgotten(self, train):
        limit, spike = 0.8 * PLAIN_PEAK, Step(loss_bytes=15 * MB)
        steps = train([STEP] * 3 + [spike] * 2 + [STEP] * 130, limit, SLOW)
        assert steps[4]["peak"] <= limit < steps[3]["peak"]
        assert steps[-1] == steps[2]


class TestWaitingWhenNothingElseWillDo:
    @pytest.mark.parametrize("regions", [False, True])
    @pytest.mark.parametrize("seed", range(10))
    def test_the_limit_holds_whatever_the_sizes_and_the_link(self, seed, regions, train):
        choose = random.Random(seed)
        sizes = [Step(choose.randint(MB // 4, MB)) for _ in range(8)]
        limit = choose.uniform(0.15, 1) * PLAIN_PEAK
        steps = train(sizes, limit, 10 ** choose.uniform(-11, -7), regions=regions)
        assert max(step["peak"] for step in steps) <= limit

    def test_what_cannot_be_rebuilt_is_copied(self, train):
        step = train([STEP] * 3, 0.2 * PLAIN_PEAK, SLOW)[-1]
        assert step["copied opaque"] == total(step, "copied") > 0
        assert step["mode"] == WAITING
        assert step["waited"] > 0


class TestTheDefaultLimitsReserve:
    CARD = CHECKPOINTED_PEAK / 0.97

    def test_a_step_with_regions_uses_it_rather_than_wait(self, train):
        steps = train([STEP] * 3, link=SLOW, card=self.CARD, regions=True)
        assert [step["waited"] for step in steps] == [0, 0, 0]
        assert 0.9 * self.CARD < steps[-1]["peak"] <= self.CARD

    def test_a_stated_limit_has_none(self, train):
        limit = 0.8 * self.CARD
        steps = train([STEP] * 3, limit, SLOW, card=self.CARD, regions=True)
        assert all(step["waited"] > 0 and step["peak"] <= limit for step in steps)

    def test_the_cpu_has_none(self, train):
        card = 100 * self.CARD * 0.9
        steps = train([Step(100 * MB)] * 3, link=SLOW, card=card, regions=True, cpu=True)
        assert max(step["peak"] for step in steps) <= 0.9 * card


class TestAFirstStep:
    def test_it_leaves_three_quarters_for_the_loss(self, train):
        limit = 2 * PLAIN_PEAK
        (step,) = train([Step(loss_bytes=0.74 * limit)], limit)
        assert 0.2 * limit < step["kept"] <= 0.25 * limit
        assert step["peak"] <= limit

    def test_nothing_leaves_while_headroom_is_ample_even_in_a_larger_step(self, train):
        steps = train([STEP, STEP, Step(3 * MB)], 13 * PLAIN_PEAK)
        assert [evicted(step) for step in steps] == [0, 0, 0]
        assert [step["mode"] for step in steps] == [SHORT, AMPLE, AMPLE]

    def test_a_step_that_just_fits_keeps_everything_once_it_is_known(self, train):
        first, _, third = train([STEP] * 3, 1.1 * PLAIN_PEAK)
        assert evicted(first) > 0
        assert (evicted(third), third["mode"]) == (0, FITTING)


class TestCopyingEarly:
    def test_a_fast_link_takes_the_dearest_records_at_no_cost(self, train):
        step = train([STEP] * 3, 0.5 * PLAIN_PEAK)[-1]
        assert step["dropped dear"] == step["waited"] == 0
        assert total(step, "copied") > 0.9 * evicted(step)

    def test_no_copy_starts_that_the_forward_pass_cannot_hide(self, train):
        step = train([STEP] * 3, 0.5 * PLAIN_PEAK, 4e-9)[-1]  # It could hide nine.
        assert 6 <= total(step, "copied") <= 9
        assert step["waited"] == 0

    def test_the_cpu_drops_what_is_cheaper_than_its_own_work_on_a_copy(self, train):
        step = train([Step(100 * MB)] * 3, 80 * PLAIN_PEAK, 1e-12, cpu=True)[-1]
        assert step["dropped cheap"] == evicted(step) > 0


class TestPinning:
    @pytest.mark.parametrize("regions", [False, True])
    def test_a_first_step_pins_nothing_that_it_can_do_without(self, regions, train):
        first, second = train([STEP] * 2, 0.6 * PLAIN_PEAK, regions=regions)
        assert 0 == first["pinned"] < second["pinned"]

    def test_a_later_step_with_regions_makes_do_with_what_is_pinned(self, train):
        larger = Step(1.2 * MB)
        steps = train([STEP] * 6 + [larger] * 62, 0.7 * PLAIN_PEAK, regions=True)
        assert steps[63]["pinned"] == steps[1]["pinned"] < steps[-1]["pinned"]
        assert total(steps[63], "copied") > 0


class TestPrefetching:
    @pytest.mark.parametrize("regions", [False, True])
    def test_every_record_is_back_before_it_is_read(self, regions, train):
        limit = 0.5 * PLAIN_PEAK
        step = train([STEP] * 3, limit, 1e-9, regions=regions)[-1]
        assert step["prefetched"] > 5
        assert step["late"] == step["waited"] == 0
        assert step["peak"] <= limit

    def test_none_starts_that_would_pass_the_limit(self, train):
        step = train([STEP] * 3, 2.5 * MB)[-1]
        assert step["late"] > step["prefetched"] == 0
        assert step["peak"] <= 2.5 * MB


class TestAfterAFailure:
    def test_steps_of_its_size_stay_lower_and_smaller_ones_are_as_before(self, train):
        steps = [STEP, STEP, Step(fails=True), STEP, Step(MB // 2)]
        _, before, _, after, smaller = train(steps, 2 * PLAIN_PEAK)
        assert after["peak"] <= 0.75 * before["peak"]
        assert evicted(smaller) == 0

    def test_no_region_is_kept_once_the_size_is_known(self, train):
        *_, after = train([STEP, Step(fails=True), STEP], 2 * PLAIN_PEAK, SLOW, regions=True)
        assert (
            after["kept"] == (12 + 4) * MB
        )  # The inputs, and the regions of the first eight saves.


class TestWeights:
    def test_none_leaves_while_there_is_room(self, stream):
        steps = stream(23 * MB, loss_bytes=MB)
        assert [(step["evicted"], step["keeps regions"]) for step in steps] == [(0, 1)] * 4

    def test_they_make_room_for_the_loss_and_the_next_steps_stream(self, stream):
        steps = stream(23 * MB, loss_bytes=8 * MB)
        assert max(step["peak"] for step in steps) <= 23 * MB
        assert [step["keeps regions"] for step in steps] == [1, 0, 0, 0]

    @pytest.mark.parametrize("written", [False, True])
    def test_each_that_cannot_stay_comes_once_in_a_pass_and_in_time(self, written, stream):
        step = stream(8.5 * MB, 5e-10, written=written)[-1]
        assert step["fetched"] == 2 * (20 - 8)
        assert step["copied"] == step["fetched"] * written
        assert step["late"] == step["waited"] == 0
        assert step["peak"] <= 8.5 * MB

    def test_with_room_for_two_the_next_is_still_fetched_ahead(self, stream):
        step = stream(2.5 * MB, loss_bytes=MB // 4)[-1]
        assert step["late"] == step["waited"] == 0
        assert step["peak"] <= 2.5 * MB


class TestAStepThatBeginsAboveItsLimit:
    def test_it_keeps_what_does_not_raise_its_peak(self, train):
        first, _, third = train([Step(last_bytes=50 * MB)] * 3, MB, base=2 * MB, regions=True)
        assert evicted(first) > evicted(third) == 0
        assert third["peak"] == first["peak"]

    def test_it_evicts_what_does(self, train):
        first, _, third = train([STEP] * 3, MB, base=2 * MB, regions=True)
        assert third["peak"] <= first["peak"] + MB < PLAIN_PEAK / 4


def test_includes_run_one_way_and_the_planner_has_none_of_torch():
    order = "plan base torch core cpu observe tiers rebuild weights report engine"
    folders = order.split()
    assert sorted(folders) == sorted(folder.name for folder in ENGINE.iterdir())
    for path in ENGINE.glob("*/*"):
        included = set(re.findall(r'#include "offload/(\w+)/', path.read_text()))
        assert included <= set(folders[: folders.index(path.parent.name) + 1]), path


def test_only_the_typed_interface_and_the_patches_of_torch_name_pythons_attributes():
    callers = {path for path in ENGINE.glob("*/*") if ".attr(" in path.read_text()}
    assert {path.name for path in callers if path.parent.name != "torch"} == {"python_side.cpp"}


def test_every_patch_of_torchs_methods_is_in_one_folder():
    patching = {path for path in ENGINE.glob("*/*") if "replace_method(" in path.read_text()}
    assert {path.parent.name for path in patching} == {"torch"}
