"""Loads the simulated device for a pytest run, and fails each test that causes a report."""

import gc
import sys

import pytest
import torch

import sim_device

MAX_REPORTS_SHOWN = 10


def pytest_configure():
    sim_device.load()


def pytest_collection_finish():
    # Garbage is collected before each test. This keeps that from walking through all of torch.
    gc.freeze()


def failing_on_reports():
    """Wraps one phase of a test. If the phase fails by itself, both failures are shown."""
    try:
        return (yield)
    finally:
        if reports := sim_device.take_reports():
            heading = f"the simulated device made {len(reports)} report(s):"
            pytest.fail("\n".join([heading, *reports[:MAX_REPORTS_SHOWN]]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    # What an earlier test left, queued or as garbage, must not reach this one's clock or counters.
    # pytest keeps the last failure for a debugger, and with it that test's tensors.
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    sim_device.free_leftovers()
    for index in range(torch.accelerator.device_count()):
        torch.accelerator.synchronize(index)
    sim_device.empty_caches()
    sim_device.unset_allocator_options()
    for index in range(torch.accelerator.device_count()):
        torch.sim.set_per_process_memory_fraction(1.0, index)
        torch.accelerator.reset_peak_memory_stats(index)
    sim_device.reset_counters()
    return (yield from failing_on_reports())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from failing_on_reports())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    return (yield from failing_on_reports())
