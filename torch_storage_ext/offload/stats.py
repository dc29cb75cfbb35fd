"""What an offloader or a budget has done so far. Pickles of the stats name this module."""

from collections import Counter
from dataclasses import dataclass, field


class Reason:
    """Why saved bytes stayed where they were: the keys of `OffloadStats.bytes_kept`."""

    PARAMETER = "parameter"
    IN_USE = "in use"
    NEWEST = "newest"
    FITS = "fits"
    SMALL = "small"
    PAUSED = "paused"
    UNSUPPORTED = "unsupported"
    NOT_OWNED = "not owned"
    NO_TIER = "disk not enabled"
    CANNOT_LEAVE = "not recomputable"
    WRITE_FAILED = "write failed"


@dataclass
class OffloadStats:
    """Totals since the offloader or the budget was made. Printing them gives a short table.

    Attributes:
        bytes_offloaded: Sent away from the device that they were computed on.
        bytes_restored: Copied back. Bytes that were needed again before they had left are not.
        bytes_to_disk: Written to spill files.
        bytes_kept: Saved for backward and not offloaded, by reason.
        stall_seconds: Time that training spent waiting for the disk.
        bytes_recomputed: Dropped in the forward pass and rebuilt in backward, by a `MemoryBudget`.
    """

    bytes_offloaded: int = 0
    bytes_restored: int = 0
    bytes_to_disk: int = 0
    bytes_kept: Counter[str] = field(default_factory=Counter)
    stall_seconds: float = 0.0
    bytes_recomputed: int = 0

    def __str__(self) -> str:
        sizes = {
            "offloaded": self.bytes_offloaded,
            "restored": self.bytes_restored,
            "written to disk": self.bytes_to_disk,
            **({"recomputed": self.bytes_recomputed} if self.bytes_recomputed else {}),
            **{f"kept: {reason}": n for reason, n in self.bytes_kept.most_common() if n},
        }
        rows = [(name, f"{nbytes / 2**20:,.1f} MiB") for name, nbytes in sizes.items()]
        rows.append(("stalled", f"{self.stall_seconds:.3f} s  "))
        return "\n".join(f"{name:<24}{value:>16}".rstrip() for name, value in rows)
