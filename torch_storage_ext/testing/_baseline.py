"""The file of known findings, which people edit and `--update-baseline` rewrites.

Each line has an op, a variant, and then a finding's kind, `supported` or `partly-supported`. The
forms of an op, such as those of `div`, share its lines. Users keep these files, so every later
release must read them.
"""

import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch_storage_ext.testing._calls import BOUNDARY_OPS, VARIANTS
from torch_storage_ext.testing._report import CHECKS, KINDS, Finding, Report

_HEADER = [
    "# For `python -m torch_storage_ext check`: the known findings, and then the ops that work.",
    "",
]

# From worst to best. A line that records what works has one of the last two in place of a kind.
_SUPPORT_LEVELS = ("unsupported", "partly-supported", "supported")


class Entry(NamedTuple):
    op: str
    variant: str
    kind: str

    @classmethod
    def of(cls, finding: Finding) -> "Entry":
        return cls(finding.op, finding.variant, finding.kind)

    @property
    def is_finding(self) -> bool:
        return self.kind in KINDS

    def __str__(self) -> str:
        return " ".join(self)


def support(report: Report) -> dict[tuple[str, str], str]:
    """The support level of each op and variant that was tried."""
    none, some, every = _SUPPORT_LEVELS
    return {
        key: none if not count else some if key in report.declined else every
        for key, count in report.calls.items()
    }


def _parse_entry(text: str) -> Entry:
    words = text.split()
    if len(words) != len(Entry._fields):
        raise ValueError(f"expected OP VARIANT KIND, as in 'split functional alias', not {text!r}")
    entry = Entry(*words)
    if not re.fullmatch(r"[\w.]+", entry.op, re.ASCII):
        raise ValueError(f"{entry.op!r} is not an OpInfo name")
    variants = VARIANTS if entry.is_finding else (*VARIANTS, *CHECKS)
    kinds = (*KINDS, *_SUPPORT_LEVELS[1:])
    for name, word, known in (("variant", entry.variant, variants), ("kind", entry.kind, kinds)):
        if word not in known:
            raise ValueError(f"unknown {name} {word!r}: expected one of {', '.join(known)}")
    return entry


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # PowerShell's `>` writes UTF-16.
    # A comment in a legacy encoding is to be written back unchanged.
    return data.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")


@dataclass
class _Comments:
    above: list[str] = field(default_factory=list)
    beside: str = ""


@dataclass
class Baseline:
    """Entries with the comments that people wrote around them, which a rewrite keeps."""

    entries: dict[Entry, _Comments] = field(default_factory=dict)
    header: list[str] = field(default_factory=_HEADER.copy)
    footer: list[str] = field(default_factory=list)
    newline: str = "\n"

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        """Raises ValueError with the number of every bad line."""
        # A file that was concatenated from others can have byte-order marks in the middle.
        text = _decode(path.read_bytes()).replace("\ufeff", "")
        baseline = cls(header=[], newline="\r\n" if "\r\n" in text else "\n")
        pending: list[str] = []
        errors = []
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text.rstrip()), 1):
            content, mark, comment = line.partition("#")
            if not content.strip():
                pending.append(line.strip())
                continue
            try:
                entry = _parse_entry(content.strip())
            except ValueError as error:
                errors.append(f"{path}, line {number}: {error}")
                continue
            if not baseline.entries:
                # The header ends at the last blank line. What follows is about the first entry.
                end = max((i + 1 for i, line in enumerate(pending) if not line), default=None)
                baseline.header, pending = pending[:end], pending[end:] if end else []
            comments = baseline.entries.setdefault(entry, _Comments())
            comments.above += pending
            comments.beside += f"  {mark}{comment}".rstrip()
            pending = []
        if errors:
            raise ValueError("\n".join(errors))
        if baseline.entries:
            baseline.footer = pending
        elif any(pending):
            baseline.header = [*pending, ""]
        return baseline

    def stale(
        self, report: Report, ops: Collection[str] | None, checks: Collection[str]
    ) -> list[Entry]:
        """The known findings that a run of these ops and checks looked for and did not find."""
        return sorted(
            entry
            for entry in self.entries.keys() - map(Entry.of, report.findings)
            if entry.is_finding
            if ops is None or entry.op in (*ops, *BOUNDARY_OPS)
            if entry.kind not in CHECKS or entry.kind in checks
        )

    def no_longer_supported(self, report: Report) -> list[Entry]:
        """The entries whose op and variant now have a lower support level than was recorded."""
        levels, rank = support(report), _SUPPORT_LEVELS.index
        return sorted(
            entry
            for entry in self.entries
            if not entry.is_finding
            if rank(levels.get((entry.op, entry.variant), entry.kind)) < rank(entry.kind)
        )

    def update(self, path: Path, report: Report, stale: Collection[Entry]) -> None:
        """Writes the baseline with what this run found, and keeps what it did not look at."""
        levels = support(report)
        broken = {(f.op, f.variant) for f in report.findings if f.kind in ("crash", "error")}
        working = {Entry(*key, levels[key]) for key in levels.keys() - broken if report.calls[key]}
        outdated = {e for e in self.entries if not e.is_finding and (e.op, e.variant) in levels}
        found = map(Entry.of, report.findings)
        self.write(path, add=[*found, *working], remove={*stale, *(outdated - working)})

    def write(self, path: Path, *, add: Iterable[Entry], remove: Collection[Entry]) -> None:
        lines = list(self.header)
        for entry in sorted({*self.entries, *add}, key=lambda e: (not e.is_finding, e)):
            comments = self.entries.get(entry, _Comments())
            # A comment above a removed entry stays: it may be about the following ones too.
            lines += comments.above
            if entry not in remove:
                lines.append(f"{entry}{comments.beside}")
        text = "".join(line + self.newline for line in lines + self.footer)
        path = path.resolve()
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            partial.write_bytes(text.encode("utf-8", "surrogateescape"))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
