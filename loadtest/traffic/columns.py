"""Which of a trace's columns mean what. Case, spaces and punctuation in names do not matter."""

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
    """Each is the file's own name for it, or None if there is none."""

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
        return (_plain(self.time), _plain(self.prompt)) == ("timestamp", "inputlength")

    @property
    def time_unit(self) -> str | None:
        """As the name gives it."""
        return _UNIT_OF.get(_plain(self.time))


def is_header(names: Iterable[str]) -> bool:
    fields = {_FIELD_OF.get(_plain(name)) for name in names}
    return bool(fields & {"prompt", "text"} and fields & {"output", "limit"})


def find_columns(names: Iterable[str]) -> Columns:
    """Raises ValueError."""
    found: dict[str, str] = {}
    for name in names:
        field = _FIELD_OF.get(_plain(name))
        if field and found.setdefault(field, name) != name:
            raise ValueError(f"{found[field]!r} and {name!r} mean the same; rename one")
    if not is_header(found.values()):
        raise ValueError(f"it needs {NEEDED}")
    if "time" not in found and "date" in found:
        found["time"] = found.pop("date")
    return Columns(**found)


def _plain(name: str | None) -> str:
    return re.sub(r"[^a-z0-9]", "", (name or "").lower().replace("µ", "u"))
