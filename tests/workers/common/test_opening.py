"""A worker checks that it has the gateway's weights, without hashing them at every start."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.services.infra.errors import ShoalError
from shoal.services.workers.common import opening


@pytest.fixture
def hashed(monkeypatch):
    folders, real = [], opening.fingerprint
    monkeypatch.setattr(opening, "fingerprint", lambda *given: folders.append(1) or real(*given))
    return folders


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


def check(folder, tiny):
    return opening.checked_weights(str(folder), tiny.spec, tiny.fingerprint, "decode")


def test_ranks_that_start_together_or_later_hash_the_weights_once(tiny, folder, hashed):
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(check, [folder] * 8, [tiny] * 8)) == [folder] * 8
    assert len(hashed) == 1


def test_a_change_is_noticed_every_time_though_size_and_date_are_the_same(tiny, folder):
    check(folder, tiny)
    path = folder / "model.safetensors"
    before, data = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # a file system's clock may be coarse
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(ShoalError, match="a decode worker found other weights"):
            check(folder, tiny)


def test_a_cache_folder_that_cannot_be_written_only_costs_the_hashing(
    tiny, folder, hashed, monkeypatch
):
    monkeypatch.setenv("SHOAL_CACHE", str(folder / "config.json"))
    assert [check(folder, tiny), check(folder, tiny), len(hashed)] == [folder, folder, 2]
