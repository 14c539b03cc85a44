"""Version 1 of the disk cache's files, which docs/caching.md describes. It must never change.

DIGEST-TAG.kv:  "SHOALKV1" | SHA-256 of the file's name and the pages | one block's pages
"""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from shoal.services.kv_cache.keys import root_digest

FOLDER = "shoal-kv-1"
NAME = re.compile(r"([0-9a-f]{64})-([0-9a-f]{16})\.kv")
MAGIC = b"SHOALKV1"
HEADER_BYTES = len(MAGIC) + hashlib.sha256().digest_size

_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def tag_of(traits: Mapping[str, str], form: str) -> str:
    """Returns the part of a name that says how a block was computed and laid out."""
    return root_digest(dict(sorted({**traits, "form": form}.items()))).hex()[:16]


def name_of(digest: bytes, tag: str) -> str:
    return f"{digest.hex()}-{tag}.kv"


def write_block(path: Path, pages: memoryview) -> None:
    """Makes a new file that only its owner can read. A failure leaves none behind."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(_header(path, pages))
            file.write(pages)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def read_block(path: Path, pages: memoryview) -> bool:
    """Fills `pages` from a file. Returns whether that is whole, ours, and under its own name."""
    try:
        descriptor = os.open(path, _READING)
        try:
            stat, header = os.fstat(descriptor), bytearray(HEADER_BYTES)
            if stat.st_uid != os.geteuid() or stat.st_size != HEADER_BYTES + pages.nbytes:
                return False
            os.readv(descriptor, [header, pages])
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return header == _header(path, pages)


def remove_block(path: Path) -> bool:
    """Deletes a file if it starts as ours do, or as a crash leaves one. Returns whether it did."""
    try:
        descriptor = os.open(path, _READING)
        try:
            start = os.read(descriptor, len(MAGIC))
        finally:
            os.close(descriptor)
        if is_ours := MAGIC.startswith(start.rstrip(b"\0")):
            path.unlink()
    except OSError:
        return False
    return is_ours


def _header(path: Path, pages: memoryview) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(pages)
    return MAGIC + checksum.digest()
