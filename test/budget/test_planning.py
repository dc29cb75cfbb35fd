"""The policy, with no tensor: steps that were measured go in, and a plan comes out."""

from dataclasses import replace

from torch_storage_ext.offload._policy import Device, Step, plan, remember

ACCELERATOR = Device(offloads=True, hides_copies=True)
CPU = Device(offloads=True, hides_copies=False)
NO_OFFLOAD = Device(offloads=False, hides_copies=True)

# Weights of 1,000, and a plain step that rises 10,000 above them. Run lean, it rose 500.
FIRST = Step(
    lean=True,
    base_bytes=1000,
    saved_bytes=9000,
    peak_bytes=1500,
    certain_peak_bytes=1500,
    plain_peak_bytes=11_000,
    plain_level_bytes=(10_000, 10_000, 10_700),
    jump_bytes=(100, 0, 300),
    cheap_bytes=4000,
    hidden_bytes=2000,
)


def history_of(*steps, limit_bytes=10**6):
    history = ()
    for step in steps:
        history = remember(history, step, limit_bytes=limit_bytes)
    return history


def planned(limit_bytes, history=None, device=ACCELERATOR, base_bytes=1000, saved_bytes=9000):
    history = history_of(FIRST) if history is None else history
    return plan(
        history, device, limit_bytes=limit_bytes, base_bytes=base_bytes, saved_bytes=saved_bytes
    )


def test_first_step_and_one_larger_than_any_before_run_lean():
    assert planned(10**6, history=()).lean
    assert planned(10**6, saved_bytes=9500).lean
    assert not planned(10**6, saved_bytes=9100).lean


def test_step_that_fits_moves_and_records_nothing():
    fitting = planned(11_200)
    assert (fitting.fits, fitting.offload_bytes, fitting.record_weights) == (True, 0, False)
    assert not planned(11_000).fits  # A hundredth of the room is kept free.


def test_smaller_step_needs_less():
    assert planned(7000, saved_bytes=4500).fits
    assert planned(5000, saved_bytes=4500).offload_bytes == planned(5000).offload_bytes - 4500


def test_step_is_planned_from_the_smallest_one_that_was_as_large():
    huge = replace(FIRST, saved_bytes=90_000, plain_peak_bytes=150_000)
    assert planned(11_200, history_of(FIRST, huge)).fits
    assert not planned(11_200, history_of(huge)).fits


def test_accelerator_offloads_all_the_excess_early_and_the_cpu_only_what_is_not_cheap():
    assert planned(6000).offload_bytes == 11_000 - 5950
    assert planned(6000, device=CPU).offload_bytes == 11_000 - 5950 - 4000
    assert planned(8000, device=CPU).offload_bytes == 0


def test_matrix_products_are_recorded_only_when_cheaper_ways_may_not_do():
    assert [planned(limit).record_weights for limit in (8000, 6000, 4000)] == [False, False, True]
    assert planned(0, history=(), device=NO_OFFLOAD).record_weights


def test_state_that_appears_after_the_first_step_takes_from_the_room():
    assert planned(11_200).fits
    assert planned(11_200, base_bytes=3000).offload_bytes > 1800


def test_accumulation_does_not_count_the_gradients_twice():
    later = replace(FIRST, lean=False, base_bytes=2000)  # The same peak, from a higher base.
    history = history_of(FIRST, later)
    assert planned(11_200, history, base_bytes=2000).fits
    assert planned(11_200, history, base_bytes=1000).fits
    assert not planned(11_200, history, base_bytes=2500).fits


def test_limit_below_a_lean_steps_peak_stays_lean():
    assert planned(1400).lean
    assert planned(0).lean
    assert planned(1400).jump_bytes == FIRST.jump_bytes


def test_lean_step_rebuilds_little_at_once_if_it_can_offload():
    assert planned(9000, history=()).chain_bytes < 1000
    assert planned(9000, history=(), device=NO_OFFLOAD).chain_bytes > 9000


def test_overshoot_is_taken_off_later_limits_until_the_step_runs_lean():
    over = replace(FIRST, lean=False, certain_peak_bytes=2300)
    once, twice = (history_of(FIRST, *[over] * count, limit_bytes=2000) for count in (1, 2))
    assert planned(2000, once).limit_bytes == planned(2000).limit_bytes - 300
    assert not planned(2000, once).lean
    assert planned(2000, twice).lean


def test_history_is_bounded_and_keeps_the_largest_step():
    sizes = [int(10**9 / 1.1**power) for power in range(100)]
    history = history_of(*(replace(FIRST, saved_bytes=size) for size in sizes))
    assert len(history) == 32
    assert not planned(10**12, history, saved_bytes=10**9).lean
