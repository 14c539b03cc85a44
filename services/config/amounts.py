"""Parses durations, sizes and rates. A bare number is in the unit that ends its setting's name."""

import re
from collections.abc import Mapping
from typing import Any

from shoal.services.infra.errors import quoted

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
}
_BYTES = {"b": 1.0} | {
    prefix + ending: float(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def in_unit_of(name: str, value: Any) -> Any:
    """Converts text to the unit in a setting's name, and returns any other value as it is."""
    if isinstance(value, str):
        for ending, read in (("_mb_s", _mb_per_s), ("_s", seconds), ("_gib", _gib)):
            if name.endswith(ending):
                return read(value)
    return value


def seconds(text: str) -> float:
    """Parses a duration such as 30, 500ms or 1m30s. Raises ValueError."""
    return _read(text, _SECONDS, 1, "a duration such as 30, 500ms or 1m30s")


def _gib(text: str) -> float:
    return _read(text, _BYTES, 2**30, "a size such as 8, 8GiB or 512MB")


def _mb_per_s(text: str) -> float:
    size, in_bits = re.subn(r"(bit/s|bps|(?<=[KMGT])b/s)$", "", text.strip())
    rate = _read(re.sub("[/p]s$", "", size), _BYTES, 1e6, "a rate such as 100, 100MB/s or 10Gbit/s")
    return rate / 8 if in_bits else rate


def _read(text: str, units: Mapping[str, float], unit: float, what: str) -> float:
    try:
        return float(text)
    except ValueError:
        part = rf"{_NUMBER}\s*([a-z]+)\s*"
    lowered = text.strip().lower()[:100]
    parts = re.findall(part, lowered)
    if not re.fullmatch(f"({part})+", lowered) or any(name not in units for _, name in parts):
        raise ValueError(f"{quoted(text)} is not {what}")
    return sum(float(number) * units[name] for number, name in parts) / unit
