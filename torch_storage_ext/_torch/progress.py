"""The progress bar of torch's downloads. It is tqdm's where that is installed."""

from typing import Any

import torch.hub


def progress_bar(what: str, total_bytes: int, *, shown: bool) -> Any:
    """A context manager whose `update` takes a number of bytes."""
    return torch.hub.tqdm(  # type: ignore[attr-defined]
        total=total_bytes,
        disable=not shown,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        desc=what,
    )
