"""What loading the simulated device does to a process, and to a run of pytest."""

import signal

import pytest

from support import run_code, run_python

pytestmark = pytest.mark.sim


SUITE = """
import pytest, torch

def test_racy(accelerator):
    x = torch.ones(4, device=accelerator)
    with torch.Stream():
        x.add_(1)

def test_on_each_device(device):
    pass

@pytest.mark.sim
def test_marked():
    pass

def test_with_no_device():
    pass
"""


@pytest.fixture
def run_suite(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    arguments = ["-m", "pytest", "-p", "conftest", "-v"]
    return lambda *flags: run_python(*arguments, *flags, cwd=tmp_path, check=False).stdout


def test_report_fails_the_test_that_caused_it_and_no_other(run_suite):
    output = run_suite("--sim-device")
    assert "test_racy[sim] FAILED" in output
    assert "race: aten::add" in output
    assert "1 failed, 2 passed, 1 deselected" in output


def test_without_the_flag_device_tests_run_on_the_cpu(run_suite):
    output = run_suite()
    assert "test_on_each_device[cpu] PASSED" in output
    assert "test_with_no_device PASSED" in output
    assert "test_marked" not in output
    assert "skipped" not in output


def test_interpreter_exits_cleanly_right_after_a_backward():
    process = run_code("""
        import sim_device, torch
        sim_device.load()
        x = torch.ones(4, device="sim", requires_grad=True)
        with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="sim"):
            x.exp().sum().backward()
    """)
    assert process.stderr == ""


def test_loading_after_a_backward_names_the_cause():
    code = """
        import sim_device, torch
        torch.ones((), requires_grad=True).backward()
        sim_device.load()
    """
    assert "before the first backward pass" in run_code(code, check=False).stderr


def test_host_dereference_of_a_device_address_crashes():
    code = """
        import ctypes, resource, sim_device, torch
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sim_device.load()
        x = torch.ones(4, device="sim")
        ctypes.string_at(x.data_ptr(), 4)
    """
    assert -run_code(code, check=False).returncode in (signal.SIGSEGV, signal.SIGBUS)
