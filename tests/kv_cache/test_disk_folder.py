"""The disk cache's files, and the size of its folder."""

import errno
import hashlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache import disk_format
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.disk_folder import DiskFolder
from shoal.services.kv_cache.disk_speed import DiskSpeed
from shoal.services.kv_cache.keys import chain, disk_form, root_digest

BLOCK_BYTES, FILE_BYTES = 32, 72
TRAITS = {"weights": "abc", "dtype": "float32"}


def open_folder(parent, files=100, traits=TRAITS, catalog=None):
    catalog = KeyCatalog() if catalog is None else catalog
    folder = DiskFolder(Path(parent), files * FILE_BYTES, traits, {"form": BLOCK_BYTES}, catalog)
    folder.prepare()
    folder.refresh()
    return folder


def prompt(number, blocks):
    return [("form", digest) for digest in chain(bytes([number]), [0] * blocks, 1)]


def save(folder, keys, used_s=1):
    """A block's pages are its digest."""
    fitted = folder.write(keys, 0, [memoryview(digest) for _, digest in keys])
    folder.mark_used(keys, used_s * 10**9)
    return fitted


def readable(folder, keys):
    def is_read(key):
        pages = bytearray(BLOCK_BYTES)
        found = folder.read(key, memoryview(pages))
        assert not found or pages == key[1]
        return found

    return [is_read(key) for key in keys]


def path_of(folder, key):
    [path] = folder.path.glob(f"{key[1].hex()}-*")
    return path


def test_a_file_of_version_1_is_read_and_written_the_same_for_ever(tmp_path):
    [digest] = chain(root_digest({"tenant": "a"}), [1, 2], 2)
    name = "b071f756c14dfa2cb3422ae96ab3731cc31eaa2cfd2fb94e1b0fa89edde319f6-1ee980638629b21b.kv"
    stored = b"SHOALKV1" + hashlib.sha256(name.encode() + digest).digest() + digest
    path = tmp_path / "shoal-kv-1" / name
    save(open_folder(tmp_path), [("form", digest)])
    assert path.read_bytes() == stored
    assert readable(open_folder(tmp_path), [("form", digest)]) == [True]
    modes = [each.stat().st_mode & 0o777 for each in (path.parent, path, path.with_name("usage"))]
    assert modes == [0o700, 0o600, 0o600]


@settings(max_examples=60)
@given(
    st.sampled_from(["cut", "zeroed", "flipped", "extended"]),
    st.integers(0, FILE_BYTES - 1),
    st.integers(1, 255),
)
def test_a_damaged_file_is_a_miss_and_is_written_again(how, at, bits):
    with tempfile.TemporaryDirectory() as parent:
        folder, keys = open_folder(parent), prompt(0, 3)
        save(folder, keys)
        data = (path := path_of(folder, keys[1])).read_bytes()
        damaged = {
            "cut": data[:at],
            "zeroed": data[:at].ljust(FILE_BYTES, b"\0"),
            "flipped": data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :],
            "extended": data + bytes(bits),
        }
        path.write_bytes(damaged[how])
        assert readable(folder, keys) == [True, False, True]
        folder.discard_damaged(keys)
        assert [*map(folder.has, keys)] == [True, False, True]
        if how != "flipped" or at >= len(disk_format.MAGIC):  # or it may be someone else's
            save(folder, keys)
            assert all(readable(folder, keys))


def test_a_file_serves_only_its_own_key_and_traits(tmp_path):
    folder, keys = open_folder(tmp_path), prompt(0, 2)
    save(folder, keys)
    other = open_folder(tmp_path, traits=TRAITS | {"dtype": "bfloat16"})
    assert (other.blocks, readable(other, keys)) == (0, [False, False])
    path_of(folder, keys[0]).replace(path_of(folder, keys[1]))
    assert readable(folder, keys) == [False, False]


@settings(max_examples=40)
@given(
    st.integers(0, 12),
    st.lists(st.tuples(*map(st.integers, (0, 0, 1), (1, 5, 8)), st.booleans()), max_size=12),
)
def test_workers_that_share_a_folder_keep_it_within_its_size(limit, saves):
    with tempfile.TemporaryDirectory() as parent:
        workers = [open_folder(parent, limit) for _ in range(2)]
        for now_s, (worker, number, blocks, restarts) in enumerate(saves, 1):
            if restarts:
                workers[worker] = open_folder(parent, limit)
            folder, keys = workers[worker], prompt(number, blocks)
            assert save(folder, keys, now_s) or blocks > limit
            on_disk = sum(path.stat().st_size for path in folder.path.glob("*.kv"))
            assert on_disk <= limit * FILE_BYTES
            assert sum(readable(folder, keys)) == min(blocks, limit)
            folder.refresh()
            assert folder.used_bytes == on_disk
            for other in range(6):  # what is left of each prompt is its start
                found = readable(folder, prompt(other, 8))
                assert found == sorted(found, reverse=True)


def test_the_least_recently_used_prefix_goes_first_and_the_catalog_hears(tmp_path):
    folder = open_folder(tmp_path, 10, catalog=(catalog := KeyCatalog()))
    old, used, new = prompt(0, 4), prompt(1, 4), prompt(2, 3)
    save(folder, used, 1)
    save(folder, old, 2)
    folder.mark_used(used, 3 * 10**9)
    save(folder, new, 4)
    held = {(disk_form(form), digest) for form, digest in [*old[:2], *used, *new]}
    assert set(catalog.news(100)[0]) == held


def test_other_peoples_files_are_never_changed(tmp_path):
    folder, keys = open_folder(tmp_path, 4), prompt(0, 2)
    save(folder, keys)
    impostor, link = (path_of(folder, key) for key in keys)
    theirs = [tmp_path / impostor.name, folder.path / "notes.kv", impostor]
    for path in theirs:
        path.write_text("mine")
    link.unlink()
    link.symlink_to(theirs[0])
    folder.discard_damaged(keys)
    for number in range(4):
        save(folder, prompt(number, 3), 2 + number)
    assert [path.read_text() for path in [*theirs, link]] == 4 * ["mine"]


def test_a_write_that_fails_leaves_no_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder, keys = open_folder(tmp_path), prompt(0, 1)
    monkeypatch.setattr(disk_format, "_header", full)
    with pytest.raises(OSError, match="No space"):
        save(folder, keys)
    assert not folder.has(keys[0])
    assert not list(folder.path.glob("*.kv"))


def test_the_folder_is_made_private_again_and_is_refused_if_it_cannot_be(tmp_path, monkeypatch):
    folder, keys = open_folder(tmp_path), prompt(0, 1)
    folder.path.chmod(0o770)
    save(folder, keys)
    assert folder.path.stat().st_mode & 0o777 == 0o700
    with pytest.raises(ShoalError, match="cannot be a folder"):
        open_folder(path_of(folder, keys[0]))
    monkeypatch.setattr(os, "geteuid", lambda: folder.path.stat().st_uid + 1)
    assert readable(folder, keys) == [False]
    with pytest.raises(ShoalError, match="belongs to another user"):
        open_folder(tmp_path)


def test_a_slow_disk_serves_only_what_is_slower_to_compute_and_is_tried_again():
    speed = DiskSpeed()
    speed.note(1, 0.01, now_s=0)
    assert speed.beats(10**6, computing_s=1, now_s=0)  # one small read shows nothing
    speed.note(10**6, 1, now_s=0)
    assert not speed.beats(10**6, computing_s=1.5, now_s=1)
    assert speed.beats(10**6, computing_s=2.5, now_s=1)
    assert speed.beats(10**6, computing_s=1.5, now_s=300)
