"""The command line: `python -m torch_storage_ext`."""

import argparse
import contextlib
import os
import platform
import shutil
import sys
from pathlib import Path

import torch

from torch_storage_ext import _C, __version__, _build


def build(_: argparse.Namespace) -> int:
    # Importing the package has already built the binary, in this user's cache. It is copied into
    # the package so that every user of a container image finds it, whatever their home directory.
    binary = Path(_C.__file__)
    installed = _build.PACKAGE_DIR / binary.name
    if binary != installed:
        partial = installed.with_suffix(f".{os.getpid()}.partial")
        try:
            shutil.copy(binary, partial)
            binary = partial.replace(installed)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            print(f"The binary stays in this user's cache: {error}", file=sys.stderr)
    print(binary)
    return 0


def info(_: argparse.Namespace) -> int:
    devices = ["cpu"]
    if torch.accelerator.is_available():
        accelerator = torch.accelerator.current_accelerator()
        devices += [f"{accelerator}:{index}" for index in range(torch.accelerator.device_count())]
    rows = {
        "torch_storage_ext": __version__,
        "torch": f"{torch.__version__} ({torch.version.git_version})",
        "python": f"{platform.python_version()} on {platform.platform()}",
        "binary": _C.__file__,
        "build cache": _build.cache_dir(),
        "devices": ", ".join(devices),
    }
    for name, value in rows.items():
        print(f"{name:<18} {value}")
    return 0


def check(arguments: argparse.Namespace) -> int:
    try:
        from torch_storage_ext.testing import _command
    except ModuleNotFoundError as error:  # Its message says what to install.
        print(f"error: {error}", file=sys.stderr)
        return 2
    return _command.check(arguments)


def add_check_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 1 if a finding is not in the baseline, or if an op that worked when the "
        "baseline was written is refused now. Exits with 2 if the check could not run."
    )
    parser.set_defaults(run=check)
    add = parser.add_argument
    add("wrap", metavar="MODULE:FUNCTION", help="makes an instance of the class from a tensor")
    add("--unwrap", metavar="MODULE:FUNCTION", help="gives an instance's values as a tensor")
    add("--ops", nargs="+", action="extend", metavar="OP", help="OpInfo names (default: all)")
    add(
        "--checks",
        nargs="+",
        action="extend",
        default=[],
        metavar="CHECK",
        help="further checks to run: any of gradient, compile and serialization",
    )
    add("--device", default="cpu", help="where the samples are made (default: %(default)s)")
    add("--tolerance", type=float, metavar="FRACTION", help="how far a result may be off")
    add("--dtype", default="float32", help="the samples' dtype (default: %(default)s)")
    add("--samples-per-op", type=int, metavar="N", help="how many of each op's samples to take")
    add("--timeout-s", type=float, metavar="SECONDS", help="how long a call may take")
    add("--json", action="store_true", help="print the report as JSON")
    add("--baseline", type=Path, metavar="FILE", help="findings that are known, and do not fail")
    add("--update-baseline", action="store_true", help="write this run's findings to the baseline")
    add("--repros", type=Path, metavar="FOLDER", help="write a script for each finding there")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_storage_ext")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser(
        "build", help="compile for the installed torch now, and keep the binary in the package"
    ).set_defaults(run=build)
    commands.add_parser("info", help="print versions, the binary and the devices").set_defaults(
        run=info
    )
    add_check_options(
        commands.add_parser("check", help="find where a tensor subclass departs from a tensor")
    )
    arguments = parser.parse_args()
    status: int = arguments.run(arguments)
    return status


if __name__ == "__main__":
    sys.exit(main())
