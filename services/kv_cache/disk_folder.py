"""The disk cache's folder: which blocks it has, and how it stays within its size.

Any number of workers may share it. Whoever adds or deletes files locks the file `usage`, which
counts the bytes of them all. The count is raised before a write, so a crash can only leave it too
high, and it is taken afresh whenever it says that the folder is full. Readers take no lock.
"""

import fcntl
import os
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache import disk_format
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.disk_format import HEADER_BYTES, NAME
from shoal.services.kv_cache.keys import Key, disk_form

_TRIMMED_SHARE = 0.9  # of the limit; trimming lists the whole folder, so it makes room to spare
_COUNT_BYTES = 8
_BLOCK_AGE_NS = 1000  # by which each block of a prompt counts as older than the one before


class DiskFolder:
    """Reads and writes blocks as files. `has` and `read` suit any thread, and the rest only one."""

    def __init__(
        self,
        parent: Path,
        limit_bytes: int,
        traits: Mapping[str, str],
        block_bytes: Mapping[str, int],
        catalog: KeyCatalog,
    ) -> None:
        """`block_bytes` has the size of a block of each form that this worker can use."""
        self.path = parent / disk_format.FOLDER
        self.block_bytes = block_bytes
        self._limit_bytes = limit_bytes
        self._tags = {form: disk_format.tag_of(traits, form) for form in block_bytes}
        self._forms = {tag: form for form, tag in self._tags.items()}
        self._catalog = catalog
        self._names: set[str] = set()  # in the folder, as far as we know
        self._has_counted = False

    @property
    def blocks(self) -> int:
        """The number of blocks that this worker can use."""
        return sum(self._catalog.count(disk_form(form)) for form in self.block_bytes)

    @property
    def used_bytes(self) -> int:
        """The size of the files that this worker can use."""
        sizes = self.block_bytes.items()
        return sum(self._catalog.count(disk_form(f)) * (HEADER_BYTES + size) for f, size in sizes)

    def has(self, key: Key) -> bool:
        """Says whether the block's file was there when last seen, without asking the disk."""
        return self._name(key) in self._names

    def read(self, key: Key, pages: memoryview) -> bool:
        """Fills `pages` with the block. Returns False if its file is missing or damaged."""
        return disk_format.read_block(self.path / self._name(key), pages)

    def prepare(self) -> None:
        """Makes the folder if need be, and closes it to other users."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError) as error:
            raise ShoalError(f"disk_cache: {self.path} cannot be a folder") from error
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise ShoalError(f"disk_cache: {self.path} is a link, or belongs to another user")
        if found.st_mode & 0o077:  # as after Kubernetes has given a volume to a group
            self.path.chmod(0o700)

    def refresh(self) -> None:
        """Learns which files there are, whoever has added or deleted them."""
        names: set[str] = set()
        with suppress(OSError):
            names = set(os.listdir(self.path))
        for name in names ^ self._names:
            self._note(name, name in names)

    def mark_used(self, keys: Sequence[Key], used_ns: int) -> None:
        """Dates a prompt's blocks, so that its end is deleted before its start."""
        for index, key in enumerate(keys):
            if self.has(key):
                name, date_ns = self._name(key), used_ns - index * _BLOCK_AGE_NS
                try:
                    os.utime(self.path / name, ns=(date_ns, date_ns), follow_symlinks=False)
                except FileNotFoundError:
                    self._note(name, False)

    def write(self, keys: Sequence[Key], start: int, blocks: Sequence[memoryview]) -> bool:
        """Adds a prompt's blocks from `start` on. Returns whether there was room for them all.

        The least recently used files make that room, except the prompt's own.
        """
        with self._locked() as usage:
            names = [self._name(key) for key in keys[start : start + len(blocks)]]
            new = [name for name in names if not os.path.lexists(self.path / name)]
            size = HEADER_BYTES + self.block_bytes[keys[0][0]]
            wanted, counted = len(new) * size, os.pread(usage, _COUNT_BYTES, 0)
            used = int.from_bytes(counted, "little")
            is_known = self._has_counted and len(counted) == _COUNT_BYTES
            if not is_known or used + wanted > self._limit_bytes:
                used = self._trim(wanted, set(map(self._name, keys)))
            fitting = set(new[: max(self._limit_bytes - used, 0) // size])
            os.pwrite(usage, (used + len(fitting) * size).to_bytes(_COUNT_BYTES, "little"), 0)
            self._has_counted = True
            for name, pages in zip(names, blocks, strict=True):
                if name in fitting:
                    disk_format.write_block(self.path / name, pages)
                elif name in new:
                    return False
                self._note(name, True)
        return True

    def discard_damaged(self, keys: Sequence[Key]) -> None:
        """Deletes those of these blocks that cannot be read, so that they can be written again."""
        pages = memoryview(bytearray(self.block_bytes[keys[0][0]]))
        suspects = [key for key in keys if not self.read(key, pages)]
        with self._locked():  # and so none is being written
            for key in suspects:
                if not self.read(key, pages):
                    disk_format.remove_block(self.path / self._name(key))
                    self._note(self._name(key), False)

    def _trim(self, wanted_bytes: int, keep: Collection[str]) -> int:
        """Deletes the oldest files if so many more bytes would not fit. Returns the bytes left."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    found = entry.stat(follow_symlinks=False)
                    files.append((found.st_mtime_ns, entry.name, found.st_size))
        used = sum(size for _, _, size in files)
        if used + wanted_bytes > self._limit_bytes:
            for _, name, size in sorted(files):
                if used + wanted_bytes <= _TRIMMED_SHARE * self._limit_bytes:
                    break
                if name not in keep and disk_format.remove_block(self.path / name):
                    used -= size
                    self._note(name, False)
        return used

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Excludes other writers, and yields the descriptor of the count of bytes."""
        self.prepare()  # it may have been deleted, to empty the cache
        usage = os.open(self.path / "usage", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _name(self, key: Key) -> str:
        return disk_format.name_of(key[1], self._tags[key[0]])

    def _note(self, name: str, is_there: bool) -> None:
        """Records that a file has come or gone, and tells the catalog if we could use it."""
        if is_there == (name in self._names):
            return
        self._names ^= {name}
        if (parts := NAME.fullmatch(name)) and (form := self._forms.get(parts[2])):
            self._catalog.notice((disk_form(form), bytes.fromhex(parts[1])), 1 if is_there else -1)
