"""Streams the rows of a CSV or JSONL file, plain or gzipped, in Unicode or Windows-1252."""

import codecs
import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.json_records import RecordError, json_records

Row = tuple[int, dict[str, Any]]
"""A row is its line's number, and its cells by column."""

MAX_LINE_CHARS = 8 * 2**20
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {b"PK\x03\x04": "a workbook or a zip archive", b"PAR1": "a Parquet file"}
_AS_WINDOWS = "shoal-cp1252"


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """Reads bytes that are not UTF-8 as Windows-1252, in which spreadsheets save CSV files.

    A trace is streamed, and its first such byte may be in any row.
    """
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS, _as_windows)


class TraceTable:
    """Represents a trace's file, whose rows may be read more than once."""

    def __init__(self, path: Path, is_header: Callable[[Sequence[str]], bool], needs: str) -> None:
        """Takes a test for the header row, and in `needs` the same in words for the user."""
        self.path = path
        self.delimiter = ""  # of a CSV file, once its first row has been read
        self._is_header = is_header
        self._needs = needs

    def problem(self, line: int, cause: str) -> ShoalError:
        """Returns an error that names the file and the row."""
        return ShoalError(f"{self.path}, row {line}: {cause}")

    def rows(self) -> Iterator[Row]:
        """Yields the rows after the header or the first JSON object, skipping any title lines."""
        lines = self._lines()
        for number, line in enumerate(islice(lines, _MOST_TITLE_LINES), 1):
            if line.lstrip().startswith("{"):
                yield from self._json_rows(chain([line], lines), number)
                return
            if line.strip() == "[" or line.replace(" ", "").startswith("[{"):
                raise self.problem(number, "this is a JSON list; give one object on each line")
            if header := self._header(line):
                yield from self._csv_rows(lines, header, number)
                return
        raise ShoalError(f"{self.path} has no header row that names {self._needs}")

    def _header(self, line: str) -> list[str] | None:
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if self._is_header(names):
                    self.delimiter = delimiter
                    return [name.strip() for name in names]
        return None

    def _csv_rows(self, lines: Iterable[str], header: list[str], above: int) -> Iterator[Row]:
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise self.problem(above, f"there are two columns named {twice[0]!r}")
        csv.field_size_limit(MAX_LINE_CHARS)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        named = max(index for index, name in enumerate(header) if name) + 1
        number = above + 1
        try:
            for record in reader:
                cells = [cell.strip() for cell in record]
                if not any(cells) or cells == header or _is_comment(cells):
                    cells = []
                if any(cells[named:]) and len(cells) > len(header):
                    cause = f"it has {len(cells)} cells, and the header has {len(header)}"
                    raise self.problem(number, f"{cause}; quote those that hold {self.delimiter!r}")
                if cells:
                    yield number, dict(zip(header, chain(cells, [""] * named), strict=False))
                number = above + reader.line_num + 1
        except csv.Error as error:
            raise self.problem(number, f"{first_line(error)}; is a quote left open?") from error

    def _json_rows(self, lines: Iterable[str], first: int) -> Iterator[Row]:
        for number, line in enumerate(lines, first):
            if line.lstrip().startswith("#"):
                continue
            try:
                for _, row in json_records(line):
                    if not isinstance(row, dict):
                        raise self.problem(number, "not a JSON object")
                    yield number, row
            except RecordError as error:
                raise self.problem(number, str(error)) from error

    def _lines(self) -> Iterator[str]:
        number = 0
        try:
            with ExitStack() as stack:
                data: Any = stack.enter_context(self.path.open("rb"))
                if data.peek(4).startswith(_GZIP):
                    data = stack.enter_context(gzip.open(data))
                if other := _OTHER_FORMATS.get(data.peek(4)[:4]):
                    raise ShoalError(f"{self.path} is {other}; save it as CSV or JSONL")
                text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), _AS_WINDOWS)
                while line := text.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    if len(line) > MAX_LINE_CHARS:
                        raise self.problem(number, f"over {MAX_LINE_CHARS // 2**20} MiB long")
                    if "\0" in line:
                        raise self.problem(number, "not plain text; save it as UTF-8")
                    yield line.lstrip("\ufeff")  # files that were joined have several marks
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise ShoalError(f"cannot read {self.path}: {reason}") from error


def _is_comment(cells: Sequence[str]) -> bool:
    """Says whether a row is a comment.

    Markdown prompts and a spreadsheet's errors start with the same sign, but have lengths.
    """
    return cells[0].startswith("#") and not any(cell[:1].isdigit() for cell in cells[1:])
