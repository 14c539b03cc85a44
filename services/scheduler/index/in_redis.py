"""Keeps the prefix index in Redis. Workers' names are unique, so services may share a database.

shoal:1:block:DIGEST   a set of "WORKER FORM"
shoal:1:worker:WORKER  a set of "DIGEST FORM", for forgetting the worker
shoal:1:mark:TOKEN     shows, by going missing, that the data was lost or will soon expire
"""

import uuid
from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from shoal.services.infra.errors import ShoalError, UnavailableError, first_line
from shoal.services.kv_cache.keys import Holder, Key

_PREFIX = "shoal:1"
_LIFETIME_S = 12 * 3600  # after which what a killed service left behind is gone
_TIMEOUT_S = 2
_BATCH_KEYS = 1000  # Redis runs nothing else during a script
# KEYS: the worker's set, then each block's. ARGV: command, worker, lifetime, then "DIGEST FORM"s.
_CHANGE = """
for i = 2, #KEYS do
  local entry = ARGV[i + 2]
  redis.call(ARGV[1], KEYS[i], ARGV[2] .. string.match(entry, " .*"))
  redis.call(ARGV[1], KEYS[1], entry)
  redis.call("EXPIRE", KEYS[i], ARGV[3])
end
redis.call("EXPIRE", KEYS[1], ARGV[3])
"""


class RedisIndex:
    """A `PrefixIndex` in Redis."""

    def __init__(self, url: str, password: str | None) -> None:
        """A password in the URL overrides `password`. No error message shows either."""
        try:
            parts = urlsplit(url)
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            self._redis: Any = redis.Redis.from_url(
                url,
                password=password,
                decode_responses=True,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
            self._redis.connection_pool.make_connection()  # which finds unknown options
        except (ValueError, TypeError, redis.RedisError) as error:
            raise ShoalError(
                "redis: not a URL of the form redis://[[USER]:PASSWORD@]HOST:PORT[/DB], "
                "or rediss:// for TLS, or it has an unknown option"
            ) from error
        self._mark = f"{_PREFIX}:mark:{uuid.uuid4().hex}"

    async def update(self, worker: str, stored: Collection[Key], removed: Collection[Key]) -> None:
        for command, keys in (("SADD", stored), ("SREM", removed)):
            entries = [f"{digest.hex()} {form}" for form, digest in keys]
            for start in range(0, len(entries), _BATCH_KEYS):
                await self._change(command, worker, entries[start : start + _BATCH_KEYS])

    async def forget(self, worker: str) -> None:
        with self._translating_errors():
            while entries := await self._redis.srandmember(_worker_key(worker), _BATCH_KEYS):
                await self._change("SREM", worker, entries)

    async def find(self, digests: Sequence[bytes]) -> Sequence[Set[Holder]]:
        with self._translating_errors():
            pipeline = self._redis.pipeline(transaction=False)
            for digest in digests:
                pipeline.smembers(_block_key(digest.hex()))
            found = await pipeline.execute()
        return [{member.partition(" ")[::2] for member in members} for members in found]

    async def is_intact(self) -> bool:
        with self._translating_errors():
            return not await self._redis.set(self._mark, 1, ex=_LIFETIME_S // 2, nx=True)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _change(self, command: str, worker: str, entries: Sequence[str]) -> None:
        keys = [_worker_key(worker), *(_block_key(entry.partition(" ")[0]) for entry in entries)]
        with self._translating_errors():
            await self._redis.eval(
                _CHANGE, len(keys), *keys, command, worker, _LIFETIME_S, *entries
            )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError as error:
            raise RefusedError(f"redis: {self.name} needs another user or password") from error
        except (redis.RedisError, OSError, UnicodeError) as error:
            kind = RefusedError if "CERTIFICATE_VERIFY" in str(error) else UnavailableError
            raise kind(f"redis: {self.name} cannot be used ({first_line(error)})") from error


class RefusedError(UnavailableError):
    """The password or the certificate is wrong, so waiting will not help."""


def _block_key(digest: str) -> str:
    return f"{_PREFIX}:block:{digest}"


def _worker_key(worker: str) -> str:
    return f"{_PREFIX}:worker:{worker}"
