"""The Makefile's choice of torch, and `make device-check` on a machine with few packages."""

import os
import re
import runpy
import subprocess
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from support import ROOT

HIDDEN = ("trl", "torchao", "expecttest", "torch_storage_ext", "__editable__")


def make(*arguments):
    # An outer `make test TORCH=...` would hand its variables down.
    environment = {**os.environ, "MAKEFLAGS": "", "PYTHONPATH": ""}
    return subprocess.run(
        ["make", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def test_another_torch_is_installed_into_an_existing_environment(tmp_path):
    python, log = tmp_path / "bin" / "python", tmp_path / "log"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\n! echo "$@" | grep -q torch==0\n')
    python.chmod(0o755)

    def installs(torch):
        log.write_text("")
        make("benchmark", f"VENV={tmp_path}", f"TORCH={torch}")
        return re.findall(r"^-m pip install -q --no-compile (.*)$", log.read_text(), re.MULTILINE)

    assert installs("torch==1") == ["torch==1", "-e .[dev] torch==1"]
    assert installs("torch==1") == []
    assert installs("torch>=2") == ["torch>=2", "-e .[dev] torch>=2"]
    assert installs("torch==0") == ["torch==0"]  # This one fails, and may have removed the last.
    assert installs("torch>=2") == ["torch>=2", "-e .[dev] torch>=2"]


@pytest.fixture
def bare_python(tmp_path):
    """An environment with this one's packages, but for the hidden ones."""
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(HIDDEN):
            (packages / entry.name).symlink_to(entry)
    return prefix / "bin" / "python"


@pytest.mark.sim
def test_device_check_passes_without_the_optional_packages(bare_python, tmp_path):
    output = tmp_path / "report.md"
    arguments = f"ARGS=--sim-device --quick --output '{output}'"
    process = make("device-check", f"PYTHON={bare_python}", arguments)
    report = output.read_text() if output.exists() else ""
    assert process.returncode == 0, process.stderr + report
    assert report.startswith("# Device check: The SIMULATED device")
    assert len(re.findall(r"^## .*: passed", report, re.MULTILINE)) == 6
    assert re.search(r"^\d+ passed", report, re.MULTILINE)
    assert "expecttest is not installed" in report
    assert report.count("Left out, as trl is not installed") == 1
    for mode in ("Checkpointing", "Selective checkpointing", "`MemoryBudget`"):
        assert re.search(rf"^\| {mode} \|.*\| identical \|$", report, re.MULTILINE)
    assert "| `save_on_cpu` |" in report
    assert "| Pinning, s for each GB | 0.36 | 0.36 |" in report
    assert re.search(r"^\| Fused AdamW \|.*\| identical \|$", report, re.MULTILINE)
    assert "| the second | `offload=True` |  |  |  | out of memory |" in report
    assert re.search(r"^\| the second .*manage_model.* identical \|$", report, re.MULTILINE)


def test_device_check_goes_on_after_a_crash_and_a_hang(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts" / "device_check.py"))
    stages = [
        script["Stage"](title, ["-c", code], deadline)
        for title, code, deadline in [
            ("Hang", "import time; time.sleep(600)", 0.2),
            ("Crash", "import os; print('| a row |'); os.kill(os.getpid(), 9)", 600),
            ("Error", "raise KeyError('the cause')", 600),
            ("Last", "print('the end')", 600),
        ]
    ]
    output = tmp_path / "report.md"
    assert script["check"]("A card", stages, output, time.monotonic()) == ["Hang", "Crash", "Error"]
    assert re.search(
        r"(?s)^# Device check: A card.*Hang: FAILED, out of time.*Crash: FAILED, exit status -9"
        r".*\| a row \|.*KeyError: 'the cause'.*Last: passed.*the end",
        output.read_text(),
    )
