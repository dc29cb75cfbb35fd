"""`python -m torch_storage_ext check`. Its options are declared in `__main__`."""

import argparse
import contextlib
import dataclasses
import json
import pkgutil
import sys
import textwrap
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from torch_storage_ext.testing._baseline import Baseline, Entry
from torch_storage_ext.testing._contents import Convert
from torch_storage_ext.testing._report import Finding, Report, by_cause, counted
from torch_storage_ext.testing._sweep import make_settings, sweep
from torch_storage_ext.testing._worker import Settings

CLEAN, WORSE_THAN_BASELINE, NO_RESULT = 0, 1, 2


def _load_function(name: str) -> Convert:
    module, _, attribute = name.partition(":")
    if not module or not attribute or module.endswith(".py"):
        raise ValueError(f"expected MODULE:FUNCTION, as in my_package.tensors:wrap, not {name!r}")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The command's own output may be JSON.
            function: Convert = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:  # A script may exit, even with 0, on being imported.
        raise ValueError(f"cannot load {name}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"{name} is {function!r}, not a function from tensor to tensor")
    return function


def _load_baseline(path: Path | None, *, updating: bool) -> Baseline:
    if path is None:
        if updating:
            raise ValueError("--update-baseline needs --baseline FILE")
        return Baseline()
    if path.exists():
        return Baseline.read(path)
    if not updating:
        raise ValueError(f"the baseline {path} does not exist. --update-baseline creates it")
    if not path.parent.is_dir():
        raise ValueError(f"the baseline's folder {path.parent} does not exist")
    return Baseline()


def _names(words: list[str]) -> list[str]:
    return " ".join(words).replace(",", " ").split()


def _settings(arguments: argparse.Namespace) -> Settings:
    dtype = getattr(torch, arguments.dtype.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"--dtype must name a torch dtype, such as bfloat16: {arguments.dtype!r}")
    limits = {"samples_per_op": arguments.samples_per_op, "timeout_s": arguments.timeout_s}
    return make_settings(
        _load_function(arguments.wrap),
        unwrap=_load_function(arguments.unwrap) if arguments.unwrap else None,
        ops=arguments.ops and _names(arguments.ops),
        dtype=dtype,
        checks=_names(arguments.checks),
        device=arguments.device,
        tolerance=arguments.tolerance,
        **{name: value for name, value in limits.items() if value is not None},
    )


class _Changes(NamedTuple):
    """How a report differs from the baseline."""

    new: list[Finding]
    stale: list[Entry]
    refused: list[Entry]


def _as_json(report: Report, changes: _Changes) -> str:
    new, stale, refused = changes
    return json.dumps(
        {
            "checked": report.checked,
            "differing": report.differing,
            "values_unread": report.values_unread,
            "findings": [dataclasses.asdict(f) | {"new": f in new} for f in report.findings],
            "before_dispatch": [dataclasses.asdict(f) for f in report.before_dispatch],
            "unsupported": report.unsupported,
            "skipped": [{"op": op, "variant": variant} for op, variant in report.skipped],
            "stale": [entry._asdict() for entry in stale],
            "no_longer_supported": [{"op": op, "variant": variant} for op, variant, _ in refused],
        },
        indent=2,
    )


def _listing(title: str, items: list[str]) -> list[str]:
    text = f"{title}: {', '.join(items)}"
    return [textwrap.fill(text, 100, subsequent_indent="  ")] if items else []


def _as_text(report: Report, changes: _Changes, baseline: Path | None, updated: bool) -> str:
    new, stale, refused = changes
    paragraphs = by_cause(new) + _listing("Unsupported", report.unsupported)
    if refused:
        lines = [
            f"  {op} {variant}: {report.declined.get((op, variant), '`wrap` takes no sample')}"
            for op, variant, _ in refused
        ]
        paragraphs.append(
            "\n".join(["Worked when the baseline was made, and refused now:", *lines])
        )
    if not updated:
        title = "No longer found, for --update-baseline to remove"
        paragraphs += _listing(title, [str(entry) for entry in stale])
    summary = report.summary()
    if updated:
        summary += f"\n{baseline}: {len(new)} added, {len(stale)} removed"
    elif baseline:
        known = len(report.findings) - len(new)
        summary += f"\n{counted(len(new), 'new finding')}, {known} known from {baseline}"
    return "\n\n".join([*paragraphs, summary])


def _check(arguments: argparse.Namespace) -> int:
    baseline = _load_baseline(arguments.baseline, updating=arguments.update_baseline)
    settings = _settings(arguments)
    if arguments.repros:
        arguments.repros.mkdir(parents=True, exist_ok=True)
    result = sweep(settings)
    report = result.report
    changes = _Changes(
        new=[finding for finding in report.findings if Entry.of(finding) not in baseline.entries],
        stale=baseline.stale(report, settings.ops, settings.checks),
        refused=baseline.no_longer_supported(report),
    )
    failed = bool(changes.new or changes.refused) and not arguments.update_baseline
    if not failed:
        result.require_comparisons()
    if arguments.update_baseline:
        baseline.update(arguments.baseline, report, changes.stale)
    for finding in report.findings if arguments.repros else ():
        script = arguments.repros / f"{'-'.join(Entry.of(finding))}.py"
        script.write_text(finding.repro, encoding="utf-8")
    if arguments.json:
        print(_as_json(report, changes))
    else:
        print(_as_text(report, changes, arguments.baseline, arguments.update_baseline))
    return WORSE_THAN_BASELINE if failed else CLEAN


def check(arguments: argparse.Namespace) -> int:
    try:
        return _check(arguments)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:  # Left to Python, it would exit with 1, which means a new finding.
        traceback.print_exc()
    return NO_RESULT
