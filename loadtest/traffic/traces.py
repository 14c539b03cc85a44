"""Reads a trace of requests: Mooncake's, Azure's, BurstGPT's, or the user's own."""

import heapq
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from shoal.loadtest.traffic import cells
from shoal.loadtest.traffic.columns import NEEDED, Columns, find_columns, is_header
from shoal.loadtest.traffic.planned import Load, PlannedCall, piece_of
from shoal.loadtest.traffic.tables import TraceTable
from shoal.loadtest.traffic.times import Times
from shoal.services.infra.errors import ShoalError

T = TypeVar("T")

MOST_TOKENS = 10**8
_CHARS_PER_TOKEN = 4
_TEXT_PIECE_TOKENS = 32
_EXCERPT_CHARS = 40
_SURROGATE = re.compile("[\ud800-\udfff]")  # stands for a byte that could not be decoded


@dataclass(frozen=True)
class TraceReading:
    """Holds the flags that settle a file which could be read in two ways."""

    time_unit: str | None = None
    decimal_mark: str | None = None
    date_order: str | None = None
    hash_tokens: int = 512


def read_trace(path: Path, most: int, reading: TraceReading | None = None) -> Load:
    """Returns the earliest `most` requests, which is all that is ever held in memory."""
    reader = _Reader(TraceTable(path, is_header, NEEDED), reading or TraceReading())
    requests = heapq.nsmallest(most, reader.requests(), key=_order)
    if not requests:
        failed = f", only {reader.empty:,} with no prompt or no output" if reader.empty else ""
        raise ShoalError(f"{path} has no requests{failed}")
    try:
        if (unit_s := reader.times.unit_s(requests)) != 1:
            requests = [replace(request, at_s=request.at_s * unit_s) for request in requests]
        notes = [*reader.notes, *reader.times.review(requests)]
    except ValueError as error:
        raise ShoalError(f"{path}: {error}") from error
    if reader.empty:
        notes.append(f"{reader.empty:,} rows with no prompt or no output were left out")
    if reader.count > most:
        notes.append(f"only the earliest {most:,} of {reader.count:,} requests are used")
    if reader.times.missing:
        requests = [replace(request, at_s=0) for request in requests]
    return Load(path.name, (), notes).with_requests(requests)


def _order(request: PlannedCall) -> tuple[object, ...]:
    """Returns a sort key that breaks every tie, so that the rows' order makes no difference."""
    return (
        request.at_s,
        request.prompt_tokens,
        request.output_tokens,
        request.tenant,
        request.pieces,
    )


class _Reader:
    """Turns a table's rows into requests, and counts those that it keeps and leaves out."""

    def __init__(self, table: TraceTable, reading: TraceReading) -> None:
        self.count = 0
        self.empty = 0
        self.notes: dict[str, None] = {}
        self._table = table
        self._reading = reading
        self._columns_of = lru_cache(64)(find_columns)
        self._found_decimal_mark = cache(self._find_decimal_mark)
        self.times = Times(reading.time_unit, self._decimal_mark, cache(self._find_date_order))

    def requests(self) -> Iterator[PlannedCall]:
        for line, row in self._table.rows():
            try:
                request = self._request(row, self._columns_of(tuple(row)))
            except ValueError as error:
                raise self._table.problem(line, str(error)) from error
            if request.prompt_tokens and request.output_tokens:
                self.count += 1
                yield request
            else:
                self.empty += 1

    def _request(self, row: dict[str, Any], columns: Columns) -> PlannedCall:
        at_s = _read(row, columns.time, lambda cell: self.times.read(cell, row, columns))
        at_s = at_s if columns.time else self.count  # which keeps the rows' order
        output = _read(row, columns.output or columns.limit, self._count)
        if columns.prompt:
            prompt = _read(row, columns.prompt, self._count)
        else:
            prompt = -(-len(_read(row, columns.text, _text)) // _CHARS_PER_TOKEN)
            self.notes[f"prompts are taken to have {_CHARS_PER_TOKEN} characters a token"] = None
        tenant = _read(row, columns.tenant, _name) if columns.tenant else ""
        return PlannedCall(at_s, prompt, output, tenant, *self._sharing(row, columns, prompt))

    def _sharing(
        self, row: dict[str, Any], columns: Columns, prompt: int
    ) -> tuple[tuple[int, ...], float]:
        """Returns the prompt's pieces, and the tokens in each."""
        if columns.hashes and (pieces := _read(row, columns.hashes, _hashes)):
            size = self._reading.hash_tokens
            if prompt and not len(pieces) - 1 <= prompt / size:
                cause = f"{len(pieces)} hash ids of {size} tokens are more than the prompt"
                raise ValueError(f"{cause}; give --hash-tokens")
            return pieces, size
        if columns.prefix and (name := _read(row, columns.prefix, _name)):
            if not columns.prefix_tokens:
                raise ValueError(f"{columns.prefix} needs a column prefix_tokens beside it")
            return (piece_of(name),), _read(row, columns.prefix_tokens, self._count)
        if columns.text and prompt and (text := _read(row, columns.text, _text)):
            step = _TEXT_PIECE_TOKENS * _CHARS_PER_TOKEN
            pieces = tuple(piece_of(text[at : at + step]) for at in range(0, len(text), step))
            return pieces, step * prompt / len(text) if columns.prompt else _TEXT_PIECE_TOKENS
        return (), 0

    def _count(self, cell: object) -> int:
        value = cells.number(cell, self._decimal_mark, whole=True)
        if value is None or value != int(value) or not 0 <= value <= MOST_TOKENS:
            raise ValueError(f"it is not a whole number from 0 to {MOST_TOKENS:,}")
        return int(value)

    def _find_decimal_mark(self) -> str | None:
        return self._reading.decimal_mark or cells.find_decimal_mark(
            (name != columns.time, row[name])
            for row, columns in self._second_pass()
            for name in (columns.time, columns.prompt, columns.output)
            if name and isinstance(row[name], str)
        )

    def _decimal_mark(self, time: object = "") -> str | None:
        """Returns the file's decimal mark.

        One that commas divide has decimal points, unless it shows otherwise.
        """
        by_commas = self._table.delimiter in ("", ",") and "," not in str(time)
        return self._found_decimal_mark() or ("." if by_commas else None)

    def _find_date_order(self) -> str | None:
        days = (
            f"{row.get(c.date or '')} {row.get(c.time or '')}" for row, c in self._second_pass()
        )
        return self._reading.date_order or cells.find_date_order(days)

    def _second_pass(self) -> Iterator[tuple[dict[str, Any], Columns]]:
        """Reads the rows a second time, for a cell that is ambiguous alone. A pipe yields none."""
        for _, row in self._table.rows() if self._table.path.is_file() else ():
            if is_header(row):
                yield row, self._columns_of(tuple(row))


def _read(row: dict[str, Any], column: str | None, parse: Callable[[Any], T]) -> T:
    """Parses one cell, and adds its column and content to any error."""
    cell = row.get(column or "")
    try:
        return parse(cell)
    except ValueError as error:
        if column is None:
            raise
        excerpt = repr(cell)[:_EXCERPT_CHARS]
        cause = "is empty" if cell in (None, "") else f"is {excerpt}, and {error}"
        raise ValueError(f"{column} {cause}") from error


def _text(cell: object) -> str:
    if not isinstance(cell, str):
        raise ValueError("it is not text")
    return cell


def _name(cell: object) -> str:
    name = "" if cell is None else str(cell).strip()
    if _SURROGATE.search(name):
        raise ValueError("it is not Unicode text; save the file as UTF-8")
    return name


def _hashes(cell: object) -> tuple[int, ...]:
    items = re.findall(r"[\w.-]+", cell) if isinstance(cell, str) else cell
    if not isinstance(items, list | None):
        raise ValueError("it is not a list")
    names = (str(item).removesuffix(".0") for item in items or ())
    return tuple(int(name) if name.isdecimal() else piece_of(name) for name in names)
