"""What a sweep found."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

# The checks that run only on request. Each is also the kind of its findings.
CHECKS = ("gradient", "compile", "serialization")
KINDS = ("crash", "error", "value", "alias", "identity", "metadata", "version", *CHECKS)


@dataclass(frozen=True)
class Finding:
    """The first call in which one variant of one op showed one kind of fault.

    Attributes:
        op: The OpInfo name, or `wrap` or `unwrap` for a fault in those.
        variant: `functional`, `method`, `inplace`, `out`, `out_empty` or `weight`.
        kind: `alias`, `identity`, `metadata`, `version`, `value`, `error` or `crash`, or the
            check that found it: `gradient`, `compile` or `serialization`.
        cause: The fault, in words that are the same for every op that has it.
        detail: The call, and what it did.
        repro: A Python script that makes the call, and fails as long as the fault is there. What
            it cannot import, such as a lambda or a local class, is pickled into it as it was.
    """

    op: str
    variant: str
    kind: str
    cause: str
    detail: str
    repro: str = field(repr=False)


@dataclass(repr=False)
class Report:
    """The result of `check_subclass`. Print it for the findings grouped by cause.

    Attributes:
        checked: The number of calls compared, not counting those of the optional checks.
        differing: How many of them showed a fault.
        values_unread: In how many of them the class's values could not be read.
        findings: One for each op, variant and kind.
        before_dispatch: Differences that torch makes for any subclass, before the class is asked.
        declined: The class's first refusal, by op and variant. For an optional check, the check's
            name takes the place of the variant, here and in the next two.
        skipped: The ops and variants in which plain tensors crashed or hung, with the way they did.
        calls: The number of calls compared, for each op and variant that was tried.
    """

    checked: int = 0
    differing: int = 0
    values_unread: int = 0
    findings: list[Finding] = field(default_factory=list)
    before_dispatch: list[Finding] = field(default_factory=list)
    declined: dict[tuple[str, str], str] = field(default_factory=dict)
    skipped: dict[tuple[str, str], str] = field(default_factory=dict)
    calls: dict[tuple[str, str], int] = field(default_factory=dict)

    @property
    def unsupported(self) -> list[str]:
        """The ops for which the class refused a call that plain tensors accept."""
        return sorted({op for op, _ in self.declined})

    def summary(self) -> str:
        """The counts of calls and findings, with which the printed report ends."""
        text = (
            f"{counted(self.checked, 'call')} compared, {self.differing:,} differing: "
            f"{counted(len(self.findings), 'finding')}, "
            f"{counted(len(self.unsupported), 'unsupported op')}"
        )
        for check in CHECKS:
            if counts := [count for (_, part), count in self.calls.items() if part == check]:
                text += f"\n{counted(sum(counts), 'call')} compared by the {check} check"
        if self.values_unread:
            text += f"\nValues could not be read in {counted(self.values_unread, 'call')}"
        for (op, variant), loss in self.skipped.items():
            text += f"\nSkipped {op} {variant}, where plain tensors failed: {loss}"
        return text

    def __repr__(self) -> str:
        return f"<Report: {self.summary()}>"

    def __str__(self) -> str:
        return "\n\n".join([*by_cause(self.findings), self.summary()])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def by_cause(findings: Iterable[Finding]) -> list[str]:
    """A paragraph for each cause, the gravest kinds first."""
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda f: (KINDS.index(f.kind), f.cause, f.op)):
        groups[finding.kind, finding.cause].append(finding)
    paragraphs = []
    for (kind, cause), group in groups.items():
        ops: dict[str, list[str]] = defaultdict(list)
        for finding in group:
            ops[finding.variant].append(finding.op)
        lines = [f"{variant}: {', '.join(names)}" for variant, names in sorted(ops.items())]
        lines.append(f"for example {group[0].detail}")
        body = [
            textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ")
            for line in lines
        ]
        paragraphs.append("\n".join([f"{kind}: {cause} ({counted(len(group), 'finding')})", *body]))
    return paragraphs
