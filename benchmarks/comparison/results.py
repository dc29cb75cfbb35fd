"""A comparison's measurements, their table, and the file in which they are stored."""

import json
import os
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from comparison.modes import Mode

MIB = 2**20


class Step(NamedTuple):
    peak_bytes: int  # Resident memory above the loaded model.
    seconds: float
    system_share: float  # The process's time in the kernel, divided by (seconds * threads).
    page_faults: int  # The minor ones. Unlike times, they do not drift.
    page_cache_bytes: int  # How much the machine's page cache grew during the forward pass.
    written_bytes: int
    recomputed_bytes: int  # What a budget recomputed.
    gradient_digest: str


@dataclass
class Series:
    """The steps of one mode. `limit_bytes` is a budget's limit above the loaded model."""

    mode: Mode
    limit_bytes: int | None
    untimed: list[Step] = field(default_factory=list)
    timed: list[Step] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        """The highest of all steps, the first included."""
        return max(step.peak_bytes for step in self.untimed + self.timed)

    @property
    def digests(self) -> set[str]:
        return {step.gradient_digest for step in self.untimed + self.timed}

    def steady(self, measure: str) -> float:
        """The median of one of `Step`'s fields over the timed steps."""
        return float(median(getattr(step, measure) for step in self.timed))

    def time_against(self, plain: "Series") -> float:
        """The median ratio to plain training's step in the same round."""
        pairs = zip(self.timed, plain.timed, strict=True)
        return median(ours.seconds / theirs.seconds for ours, theirs in pairs)


def table(results: list[Series], *, system: bool = False) -> str:
    """A Markdown table, in MiB. `system` adds columns for the kernel's work."""
    cells = [_cells(series, results[0], system) for series in results]
    rows = [list(cells[0]), *(list(row.values()) for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cells(series: Series, plain: Series, system: bool) -> dict[str, str]:
    def memory(nbytes: float, plain_bytes: float) -> str:
        return f"{nbytes / MIB:.0f} ({nbytes / plain_bytes:.2f}x)"

    limit = series.limit_bytes
    is_over = limit is not None and series.peak_bytes > limit
    recomputed = series.steady("recomputed_bytes")
    reruns_all = series.mode.checkpointing and limit is None
    cells = {
        "mode": series.mode.name,
        "limit": "" if limit is None else f"{limit / MIB:.0f}" + " OVER" * is_over,
        "peak": memory(series.peak_bytes, plain.peak_bytes),
        "steady peak": memory(series.steady("peak_bytes"), plain.steady("peak_bytes")),
        "step": f"{series.steady('seconds'):.2f} s ({series.time_against(plain):.2f}x)",
        "written": f"{series.steady('written_bytes') / MIB:.0f}",
        "recomputed": "layers" if reruns_all else f"{recomputed / MIB:.0f}",
    }
    if system:
        cells["system"] = f"{series.steady('system_share'):.1%}"
        cells["page faults"] = f"{series.steady('page_faults'):,.0f}"
        cells["page cache"] = f"{series.steady('page_cache_bytes') / MIB:.0f}"
    is_identical = len(series.digests | plain.digests) == 1
    return {**cells, "gradients": "identical" if is_identical else "DIFFERENT"}


class Run(NamedTuple):
    """One comparison. Plain training is the first of its results."""

    workload: str
    threads: int
    torch_version: str
    results: list[Series]


def append_run(path: str | os.PathLike[str], run: Run) -> None:
    """Adds one line of JSON, with every step, to the file."""
    results = [
        {
            "mode": series.mode._asdict(),
            "limit_bytes": series.limit_bytes,
            "untimed": [step._asdict() for step in series.untimed],
            "timed": [step._asdict() for step in series.timed],
        }
        for series in run.results
    ]
    with open(path, "a") as file:
        print(json.dumps({**run._asdict(), "results": results}), file=file)


def read_runs(path: str | os.PathLike[str]) -> list[Run]:
    def series(stored: dict[str, Any]) -> Series:
        untimed, timed = ([Step(**step) for step in stored[key]] for key in ("untimed", "timed"))
        return Series(Mode(**stored["mode"]), stored["limit_bytes"], untimed, timed)

    with open(path) as file:
        runs = [json.loads(line) for line in file]
    return [Run(**{**run, "results": list(map(series, run["results"]))}) for run in runs]
