"""Writes and reads results as JSON files. Each is a dataclass with a `format_version`."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from shoal.services.config.problems import describe_problem
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text, write_atomically
from shoal.services.infra.json_records import RecordError, json_records

T = TypeVar("T")

_MOST_BYTES = 2**30


def write_record(path: Path, record: Any) -> None:
    write_atomically(path, TypeAdapter(type(record)).dump_json(record, indent=1) + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the content of a results file of any kind or version."""

    def refuse(constant: str) -> None:
        raise ShoalError(f"{path} is not JSON that Shoal wrote: it holds {constant}")

    decoder = json.JSONDecoder(parse_constant=refuse)
    try:
        records = [record for _, record in json_records(read_text(path, _MOST_BYTES), decoder)]
    except RecordError as error:
        raise ShoalError(
            f"{path} is not JSON that Shoal wrote: line {error.line}: {error}"
        ) from error
    content = records[0] if len(records) == 1 else None
    if not isinstance(content, dict) or content.get("format_version") is None:
        raise ShoalError(f"{path} is not JSON that Shoal wrote: it has no format_version")
    return content


def parse_record(content: dict[str, Any], kind: type[T], path: Path) -> T:
    """Validates a file's content as a record of this kind.

    A record's default `format_version` is its newest, and every earlier one is read too.
    """
    version, known = content["format_version"], range(1, vars(kind)["format_version"] + 1)
    if version not in known:
        readable = " and ".join(map(str, known))
        raise ShoalError(f"{path} has format version {version!r}; this Shoal reads {readable}")
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise ShoalError(f"{path}: {describe_problem(error)}") from error


def read_record(path: Path, kind: type[T]) -> T:
    return parse_record(read_json(path), kind, path)
