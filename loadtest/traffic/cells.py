"""Parses numbers and dates as people write them. Each function raises ValueError with the cause.

Where one cell has two readings, as with 1,234 or 01/02/2024, the rest of the file decides.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

import dateutil.parser

_SPACERS = re.compile(r"(?<=\d)[ \u00a0\u202f\u2009'\u2019_](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = {  # by decimal mark
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}
_DAY_AND_MONTH = re.compile(r"\b(?<![\d:.,/-])(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_TIME_OF_DAY = re.compile(r"\d:\d\d|\dT\d{4}")
_HOURS_LOST = re.compile(r"\d+:\d\d[.,]\d+")
_SHORT_YEAR = re.compile(r"\d\d?-\d\d?-\d\d")
_RESPELLINGS = {
    r"^(20\d{6})(\d{6})$": r"\1T\2",
    r"(?<=/\d{4}):(?=\d\d:)| @ ": " ",  # web servers' logs, and Kibana
    r"(?<=\d ([+-])\d{4}) [A-Z]+$": "",  # a zone's name after its offset
}
_DEFAULT_DAY = datetime(2000, 1, 1)


def number(
    cell: object, decimal_mark: Callable[[], str | None], whole: bool = False
) -> float | None:
    """Parses a number, or returns None if the cell is not one.

    `decimal_mark` is called only when it matters.
    """
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        return None
    text = cell if isinstance(cell, str) else repr(cell)
    if isinstance(cell, str) and not (text.isascii() and text.isdigit()):
        text = _SPACERS.sub("", text)
        marks = [mark for mark, form in _NUMBER.items() if form.fullmatch(text)]
        if not marks or not any(map(str.isdigit, text.lower().partition("e")[0])):
            return None
        mark: str | None = marks[0]
        if _AMBIGUOUS.fullmatch(text):
            grouped = "." if "," in text else ","
            mark = grouped if whole and not text.endswith("000") else decimal_mark()
        if mark is None:
            raise ValueError("it may have a decimal mark or a thousands mark; give --decimal-mark")
        text = text.replace("," if mark == "." else ".", "").replace(",", ".")
    value = float(text)
    return value if math.isfinite(value) else None


def find_decimal_mark(counts_and_times: Iterable[tuple[bool, str]]) -> str | None:
    """Returns the mark of the first cell that shows it.

    Each cell comes with whether it must be a whole number.
    """
    for whole, cell in counts_and_times:
        text = _SPACERS.sub("", cell)
        marks = [mark for mark, form in _NUMBER.items() if form.fullmatch(text)]
        if len(marks) == 1:
            return marks[0]
        if whole and _AMBIGUOUS.fullmatch(text) and not text.endswith("000"):
            return "." if "," in text else ","
    return None


def timestamp_s(cell: str, date_order: Callable[[], str | None]) -> float:
    """Parses a date and time into seconds since 1970. A time with no zone is taken as UTC."""
    for odd, usual in _RESPELLINGS.items():
        cell = re.sub(odd, usual, cell)
    if _HOURS_LOST.fullmatch(cell):
        raise ValueError("it has lost its date and hour; have the spreadsheet show them")
    if not _TIME_OF_DAY.search(cell):
        raise ValueError("it is not a number, or a date with a time")
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        order = date_order() if _DAY_AND_MONTH.search(cell) else "mdy"
        if order is None:
            raise ValueError(
                "its day, month and year have two readings; give --date-order"
            ) from None
        try:
            with warnings.catch_warnings(action="error"):  # such as for an unknown zone
                moment = dateutil.parser.parse(
                    cell, default=_DEFAULT_DAY, dayfirst=order == "dmy", yearfirst=order == "ymd"
                )
        except (ValueError, OverflowError, Warning) as error:
            raise ValueError("it is not a date and time that we can read") from error
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def find_date_order(cells: Iterable[str]) -> str | None:
    """Returns "dmy" or "mdy" if the cells show which.

    If every row is of one day, the order makes no difference.
    """
    days = set()
    for found in filter(None, map(_DAY_AND_MONTH.search, cells)):
        first, second = int(found[1]), int(found[3])
        if not _SHORT_YEAR.fullmatch(found[0]) and (found[2] == "." or max(first, second) > 12):
            return "dmy" if second <= 12 else "mdy"
        days.add((first, second, found[4]))
    return "mdy" if len(days) == 1 else None
