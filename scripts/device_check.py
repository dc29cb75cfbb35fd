"""Runs the device tests and benchmarks on this machine's accelerator, and writes a Markdown report.

    make device-check

It installs nothing, needs no network, and ends within ten minutes. Each stage has a process of
its own, so a failure or a crash in one does not lose the others.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
MAX_LOG_LINES = 300


class Stage(NamedTuple):
    title: str
    arguments: list[str]  # The command line, after `python`.
    # Counted from the start of the whole check, so a stage may use the time that earlier ones left.
    deadline_seconds: float
    prints_markdown: bool = False


class Outcome(NamedTuple):
    failure: str | None
    seconds: float
    stdout: str
    stderr: str


def plan(simulated, quick):
    device = ["--sim-device"] if simulated else []
    tests = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
    tests += ["--timeout", "90", *(device or ["--accelerator-only"])]
    # A quick run still collects every file, since that is where a missing package would stop it.
    tests += ["-k", "test_storage.py"] if quick else ["-n", str(min(4, os.cpu_count()))]
    trainer = ["benchmarks/small_card.py", *device]
    memory = ["benchmarks/accelerator.py", *device, "--layers", "1" if quick else "4"]
    if quick:
        trainer += ["--layers", "4", "--bits", "16"]
        memory += ["--links", "50"]
    # The questions that the design rests on come first.
    return [
        Stage("Build", ["-m", "torch_storage_ext", "info"], 180),
        Stage("The card's costs", ["benchmarks/card_costs.py", *device], 205, prints_markdown=True),
        Stage(
            "A weight at home", ["benchmarks/weight_at_home.py", *device], 245, prints_markdown=True
        ),
        Stage("A trainer on a small card", trainer, 430, prints_markdown=True),
        Stage("Device tests", tests, 540),
        Stage("Memory against time", memory, 590, prints_markdown=True),
    ]


def run(arguments, limit_seconds):
    """Runs Python on this checkout, and keeps what it printed even if it has to be killed."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "CI": "",  # Packages may be missing here, so a skip is no failure.
    }
    began = time.monotonic()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            status = process.wait(limit_seconds)
            failure = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = "out of time"
            process.send_signal(signal.SIGINT)  # pytest then prints the failures that it has seen.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            # A worker that outlived the stage would hold on to the device's memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return Outcome(failure, time.monotonic() - began, stdout.read(), stderr.read())


def fenced(log):
    lines = log.strip().splitlines()
    if len(lines) > MAX_LOG_LINES:
        half = MAX_LOG_LINES // 2
        lines[half:-half] = [f"[{len(lines) - 2 * half} lines are left out]"]
    return "\n".join(["````text", *lines, "````"])


def section(stage, outcome):
    verdict = f"FAILED, {outcome.failure}" if outcome.failure else "passed"
    parts = [
        f"## {stage.title}: {verdict} ({outcome.seconds:.0f} s)",
        outcome.stdout.strip() if stage.prints_markdown else fenced(outcome.stdout),
    ]
    if outcome.failure and outcome.stderr:
        parts.append(fenced(outcome.stderr))
    return "\n\n".join(parts) + "\n\n"


def check(hardware, stages, output, began):
    """Adds to the report after each stage, and returns the titles of those that failed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    with output.open("w", encoding="utf-8") as report:
        print(f"# Device check: {hardware}\n", file=report, flush=True)
        for stage in stages:
            print(f"{stage.title}...", flush=True)
            outcome = run(stage.arguments, began + stage.deadline_seconds - time.monotonic())
            print(section(stage, outcome), end="", file=report, flush=True)
            if outcome.failure:
                failed.append(stage.title)
    return failed


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "device-check.md")
    parser.add_argument("--sim-device", action="store_true", help="check the simulated device")
    parser.add_argument("--quick", action="store_true", help="a few tests, and a few layers")
    options = parser.parse_args()

    found = run(["benchmarks/hardware.py", *["--sim-device"] * options.sim_device], 120)
    if found.failure:
        sys.exit(f"{found.stderr}The check cannot start with {sys.executable}: {found.failure}.")
    hardware = found.stdout.strip()
    print(hardware, flush=True)
    failed = check(hardware, plan(options.sim_device, options.quick), options.output, began)
    print(f"The report is in {options.output}.")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
