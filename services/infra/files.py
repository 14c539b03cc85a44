"""Reads users' text files, and writes ours so that no reader sees half of one."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

from shoal.services.infra.errors import ShoalError

MAX_TEXT_BYTES = 64 * 2**20


def cache_folder() -> Path:
    """Returns the folder in which profiles and processor measurements are kept."""
    if folder := os.environ.get("SHOAL_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal"


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise ShoalError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise ShoalError(f"{path} is over the limit of {most_bytes // 2**20} MiB")
    return data


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Returns a file's text, as `decode_text` gives it."""
    return decode_text(read_bytes(path, most_bytes), str(path), most_bytes)


def read_texts(paths: Iterable[Path]) -> str:
    """Returns several files' texts, with a blank line between them."""
    return "\n\n".join(read_text(path).strip() for path in paths)


def decode_text(data: bytes, source: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and turns every kind of line end into a newline."""
    if len(data) > most_bytes:
        raise ShoalError(f"{source} is over the limit of {most_bytes // 2**20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ShoalError(f"{source}, line {line}: not Unicode text; save it as UTF-8") from error
    if "\0" in text:
        raise ShoalError(f"{source} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file in one step, making its folder if need be."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ShoalError(f"cannot write {path}: {error.strerror}") from error


def require_writable(folder: Path) -> None:
    """Finds out before long work, not after it, that the result could not be saved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ShoalError(f"cannot write in {folder}: {reason}") from error
