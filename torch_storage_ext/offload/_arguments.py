"""Checks arguments, and reads and writes sizes in bytes."""

import numbers
import os
import re
from fractions import Fraction
from pathlib import Path

from torch_storage_ext.offload._disk import spill_directory

_UNITS = {
    "B": 1,
    **{
        f"{prefix}{binary}{suffix}": (1024 if binary else 1000) ** power
        for power, prefix in enumerate("KMGT", 1)
        for binary in ("", "I")
        for suffix in ("", "B")
    },
}
_LIMIT_FORMS = (
    'a whole number of bytes, text such as "20GiB", "1.5 GB", "512M" or "20Gi" (k, M, G and T are '
    'powers of 1,000, and with an i of 1,024), a share of the device up to "100%", 0 for the least '
    "memory, or None for what the device can give"
)
UNBOUNDED_BYTES = 2**62  # More than any machine has, yet C++ can add to it with no overflow.


def parse_limit(limit: object) -> int | Fraction | None:
    """Returns bytes, or a `Fraction` for a share of what the device can give."""
    if limit is None:
        return None
    problem = f"limit must be {_LIMIT_FORMS}, not {limit!r}"
    if _looks_like_a_share(limit):
        share = float(limit) * 100  # type: ignore[arg-type]
        raise ValueError(f'write "{share:g}%" for that share of the device: {problem}')
    if isinstance(limit, str):
        found = re.fullmatch(
            r"(\d{1,99}(?:\.\d{0,99})?|\.\d{1,99})\s*([A-Z]*|%)", limit.strip().upper()
        )
        if found is None:
            raise ValueError(problem)
        number, unit = Fraction(found[1]), found[2]
        if unit == "%" and number <= 100:
            return number / 100
        if unit in _UNITS or (not unit and number.denominator == 1):
            return min(int(number * _UNITS[unit or "B"]), UNBOUNDED_BYTES)
        raise ValueError(problem)
    try:
        return whole("limit", limit, 0)
    except (TypeError, ValueError) as error:
        raise type(error)(problem) from None


def _looks_like_a_share(limit: object) -> bool:
    """Whether it is a number such as 0.8 or 1.0. Nobody means one byte by the second."""
    if isinstance(limit, str) and re.fullmatch(r"[01]?\.\d{1,99}", limit.strip()):
        limit = float(limit)
    if isinstance(limit, numbers.Integral) or not isinstance(limit, numbers.Real):
        return False
    return 0 < float(limit) <= 1


def format_bytes(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:,.0f} {unit}" if unit == "bytes" else f"{nbytes:,.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.2f} GiB"


def whole(name: str, value: object, minimum: int) -> int:
    """Takes floats such as 2e9 too, if they are whole."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = float(value)
    if not number.is_integer() or number < minimum:
        raise ValueError(f"{name} must be a whole number, at least {minimum}, not {value!r}")
    return min(int(number), UNBOUNDED_BYTES)


def whole_or_none(name: str, value: object, minimum: int) -> int | None:
    return None if value is None else whole(name, value, minimum)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def checked_directory(directory: object, *, needed: bool) -> Path | None:
    """The directory that was asked for, or the default one if that is certain to be needed."""
    if not isinstance(directory, str | os.PathLike | None):
        raise TypeError(f"directory must be a path or None, not {directory!r}")
    return spill_directory(directory) if needed or directory is not None else None
