"""Fetches a model's files from the Hugging Face hub, or a mirror of it, into the hub's cache.

A name may end in @REVISION, with a commit, a tag or a branch.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

LAST = "tokenizer_config.json"  # fetched last, so a cache that has it has the other files too
_PARALLEL_DOWNLOADS = 8


def cached(name: str) -> Path | None:
    """Returns the cached folder of a model, however complete. It needs no network."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    found = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    return Path(found).parent if isinstance(found, str) else None


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """Downloads file by file, since a mirror may fail to list a commit for `snapshot_download`."""
    from huggingface_hub import hf_hub_download, model_info

    name, _, revision = name.partition("@")
    listed = [file.rfilename for file in model_info(name, revision=revision or None).siblings or ()]
    wanted = {file for file in listed for pattern in patterns if fnmatch(file, pattern)}
    folder = Path(hf_hub_download(name, "config.json", revision=revision or None)).parent
    download = partial(hf_hub_download, name, revision=folder.name)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download, sorted(wanted - {LAST})))
    if LAST in wanted:
        download(LAST)
    return folder
