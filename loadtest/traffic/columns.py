"""Recognises a trace's columns. Case, spaces and punctuation in their names do not matter."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}
NEEDED = "a prompt length and an output length, such as prompt_tokens and output_tokens"

_TIMES = "timestamp time ts arrival arrivaltime arrivedat at start starttime createdat datetime"
_SUFFIXES = {"": None, "utc": None, "sec": "s", "seconds": "s", "millis": "ms"}
_SUFFIXES |= {unit: unit for unit in UNITS_S}
_UNIT_OF = {name + suffix: unit for name in _TIMES.split() for suffix, unit in _SUFFIXES.items()}
_NAMES = {
    "time": " ".join(_UNIT_OF),
    "date": "date",
    "prompt": "prompttokens promptlength promptlen inputtokens inputlength inputlen contexttokens "
    "requesttokens",
    "output": "outputtokens outputlength outputlen completiontokens generatedtokens responsetokens",
    "limit": "maxtokens",
    "text": "prompt",
    "hashes": "hashids",
    "prefix": "prefixid",
    "prefix_tokens": "prefixtokens prefixlength",
    "tenant": "tenant",
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names.split()}


@dataclass(frozen=True)
class Columns:
    """Holds the file's own name for each column, or None where it has none."""

    time: str | None = None
    date: str | None = None
    prompt: str | None = None
    output: str | None = None
    limit: str | None = None  # stands in for `output`
    text: str | None = None
    hashes: str | None = None
    prefix: str | None = None
    prefix_tokens: str | None = None
    tenant: str | None = None

    @property
    def has_mooncakes_names(self) -> bool:
        return (_normalised(self.time), _normalised(self.prompt)) == ("timestamp", "inputlength")

    @property
    def time_unit(self) -> str | None:
        """Returns the unit that the time column's name gives, if any."""
        return _UNIT_OF.get(_normalised(self.time))


def is_header(names: Iterable[str]) -> bool:
    """Says whether these names include both a prompt and an output length."""
    fields = {_FIELD_OF.get(_normalised(name)) for name in names}
    return bool(fields & {"prompt", "text"} and fields & {"output", "limit"})


def find_columns(names: Iterable[str]) -> Columns:
    """Maps a header's names to their meanings. Raises ValueError."""
    found: dict[str, str] = {}
    for name in names:
        field = _FIELD_OF.get(_normalised(name))
        if field and found.setdefault(field, name) != name:
            raise ValueError(f"{found[field]!r} and {name!r} mean the same; rename one")
    if not is_header(found.values()):
        raise ValueError(f"it needs {NEEDED}")
    if "time" not in found and "date" in found:
        found["time"] = found.pop("date")
    return Columns(**found)


def _normalised(name: str | None) -> str:
    return re.sub(r"[^a-z0-9]", "", (name or "").lower().replace("µ", "u"))
