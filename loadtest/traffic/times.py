"""Reads a trace's times, and refuses those that could be out by a unit or by a day."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from shoal.loadtest.traffic import cells
from shoal.loadtest.traffic.columns import UNITS_S, Columns
from shoal.loadtest.traffic.planned import PlannedCall

# A time of this century, counted from 1970 in these units, is at least so large.
_EPOCH_FLOORS = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e9}
_SPREADSHEET_DAYS = 36526, 73050  # this century, as a spreadsheet counts
_DATE_IN_DIGITS = re.compile(r"20\d{12}")
_NO_DATE = re.compile(r"\d\d?:[\d:.,]+ ?([ap]m|z|utc|[+-][\d:]+)?", re.IGNORECASE)
_HALF_A_DAY_S = 12 * 3600
_UNDECIDED = "seconds or milliseconds"  # until the whole file has been read
_LEAST_GAP_MS = 10  # between requests, on average; Mooncake's published traces have about 300
_DOUBTFUL_GAP_S = 60


class Times:
    """Parses one trace's time column, row by row. Each method raises ValueError with the cause."""

    def __init__(
        self,
        unit: str | None,
        decimal_mark: Callable[[object], str | None],
        date_order: Callable[[], str | None],
    ) -> None:
        self._unit = unit
        self._decimal_mark = decimal_mark
        self._date_order = date_order
        self._clock: str | None = None  # how the first row told its time
        self._assumed_seconds = False
        self._has_fractions = False
        self._has_hashes = False
        self._last_s = 0.0

    def read(self, cell: object, row: dict[str, Any], columns: Columns) -> float:
        """Returns seconds, or a number that `unit_s` must still be asked about."""
        if columns.time is None:
            clock, time_s = "no time", 0.0
        elif (value := self._number(cell)) is not None:
            unit = self._unit_of(value, columns)
            clock, time_s = f"a number of {unit}", value * UNITS_S.get(unit, 1)
            self._has_fractions |= value != int(value)
            self._has_hashes |= columns.hashes is not None
        else:
            clock, time_s = "a date", self._moment_s(str(cell), row.get(columns.date or ""))
        self._clock = self._clock or clock
        if clock != self._clock:
            raise ValueError(f"it has {clock}, and the first row has {self._clock}")
        return time_s

    @property
    def missing(self) -> bool:
        """Says whether the trace has no time column."""
        return self._clock == "no time"

    def unit_s(self, requests: Sequence[PlannedCall]) -> float:
        """Returns what the times of these requests, which are in order, must yet be multiplied by.

        Mooncake writes whole milliseconds beside hash ids, and guidellm seconds, under one name.
        """
        span = requests[-1].at_s - requests[0].at_s
        if self._clock != f"a number of {_UNDECIDED}" or not span:
            return 1
        if self._has_fractions and not self._has_hashes:
            return 1
        is_plausible = span >= _LEAST_GAP_MS * (len(requests) - 1)
        if self._has_hashes and not self._has_fractions and is_plausible:
            self._assumed_seconds = False
            return UNITS_S["ms"]
        raise ValueError(f"its times may be {_UNDECIDED}; give --time-unit s or --time-unit ms")

    def review(self, requests: Sequence[PlannedCall]) -> list[str]:
        """Returns notes on doubtful times among these requests, which are in order."""
        first_s, last_s = requests[0].at_s, requests[-1].at_s
        earliest, latest = _SPREADSHEET_DAYS
        if self._assumed_seconds and earliest < first_s < last_s < min(first_s + 366, latest):
            raise ValueError("its times may be a spreadsheet's count of days; give --time-unit")
        if self.missing:
            return ["no column has a name for times, such as time or timestamp"]
        is_sparse = last_s - first_s > _DOUBTFUL_GAP_S * max(len(requests) - 1, 1)
        if self._assumed_seconds and is_sparse and not self._has_fractions:
            return ["times are taken to be seconds; if they are not, give --time-unit"]
        minutes = [request.at_s / 60 for request in requests]
        shared = self._clock == "a date" and len(set(minutes)) < len(minutes)
        if shared and all(minute.is_integer() for minute in minutes):
            return ["times are given only to the minute, so each minute's requests come at once"]
        return []

    def _number(self, cell: object) -> float | None:
        if self._unit is None and _DATE_IN_DIGITS.fullmatch(str(cell)):
            return None
        return cells.number(cell, lambda: self._decimal_mark(cell))

    def _unit_of(self, value: float, columns: Columns) -> str:
        epoch = next((unit for unit, floor in _EPOCH_FLOORS.items() if value >= floor), None)
        unit = self._unit or columns.time_unit or epoch
        self._assumed_seconds = unit is None
        return unit or (_UNDECIDED if columns.has_mooncakes_names else "s")

    def _moment_s(self, text: str, date: object) -> float:
        if not _NO_DATE.fullmatch(text):
            return cells.timestamp_s(text, self._date_order)
        if date is not None:
            return cells.timestamp_s(f"{date} {text}", self._date_order)
        before_s, self._last_s = self._last_s, cells.timestamp_s(text, self._date_order)
        if before_s - self._last_s > _HALF_A_DAY_S:
            raise ValueError("it may be of the next day; add a column named date")
        return self._last_s
