import gc
import os

import pytest
import torch

import prerequisites
import torch_storage_ext as tse
from sim_device import pytest_plugin

# Inductor would otherwise compile and load a trial program for each vector instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_addoption(parser):
    parser.addoption(
        "--sim-device",
        action="store_true",
        help="run the device tests, and only those, on the simulated accelerator",
    )
    parser.addoption(
        "--accelerator-only",
        action="store_true",
        help="run the device tests, and only those, on the machine's accelerator",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sim: runs only with --sim-device")
    if config.getoption("--sim-device"):
        config.pluginmanager.register(pytest_plugin)
    if config.getoption("--accelerator-only") and not present_accelerators():
        raise pytest.UsageError("--accelerator-only needs an accelerator, and torch finds none")


def present_accelerators():
    if not torch.accelerator.is_available():
        return []
    return [torch.accelerator.current_accelerator().type]


def only_device_tests(config):
    return config.getoption("--sim-device") or config.getoption("--accelerator-only")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on every device, and `accelerator` on all but the CPU."""
    accelerators = present_accelerators()
    if "device" in metafunc.fixturenames:
        cpu = [] if only_device_tests(metafunc.config) else ["cpu"]
        metafunc.parametrize("device", cpu + accelerators)
    if "accelerator" in metafunc.fixturenames and accelerators:
        metafunc.parametrize("accelerator", accelerators)


def belongs_in_this_run(item):
    arguments = getattr(item, "fixturenames", ())
    marked = item.get_closest_marker("sim") is not None
    if marked:
        return item.config.getoption("--sim-device")
    if only_device_tests(item.config):
        return "device" in arguments or "accelerator" in arguments
    return "accelerator" not in arguments or bool(present_accelerators())


def pytest_collection_modifyitems(config, items):
    """Leaves out what the other run covers, so that a skip always means something untested."""
    config.hook.pytest_deselected(items=[item for item in items if not belongs_in_this_run(item)])
    items[:] = filter(belongs_in_this_run, items)


def pytest_collection_finish():
    """Hundreds of tests run the cycle collector, which need not look at all that was imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["function", "op"])
def ops(request):
    """Each of the two front ends of the storage ops."""
    return tse if request.param == "function" else torch.ops.torch_storage_ext


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skips_in_ci(prerequisites.skip_if_one_was_missing((yield)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with prerequisites.deferring_missing_imports():
        report = yield
    return fail_skips_in_ci(prerequisites.skip_if_one_was_missing(report))


def fail_skips_in_ci(report):
    """CI has everything that the suite needs, so a skip there is a test that went missing."""
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
