"""Keeps the responses of `/v1/responses` for a while, so that any gateway can continue one."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

LIFETIME_S = 3600
TENANT_BYTES = 128 * 2**20
TOTAL_BYTES = 256 * 2**20
_BYTES_PER_ENTRY = 512  # besides its data


@dataclass(frozen=True)
class _Entry:
    data: bytes
    expires_s: float


class ResponseStore:
    """Holds opaque data by tenant and id. Past a bound, whoever holds most loses their oldest."""

    def __init__(self) -> None:
        self._entries: dict[str, OrderedDict[str, _Entry]] = {}  # by tenant, oldest first
        self._bytes: Counter[str] = Counter()

    def put(self, tenant: str, name: str, data: bytes, now_s: float) -> None:
        self.delete(tenant, name)
        self._entries.setdefault(tenant, OrderedDict())[name] = _Entry(data, now_s + LIFETIME_S)
        self._bytes[tenant] += len(data) + _BYTES_PER_ENTRY
        while self._bytes[tenant] > TENANT_BYTES:
            self._delete_oldest(tenant)
        while self._bytes.total() > TOTAL_BYTES:
            [(largest, _)] = self._bytes.most_common(1)
            self._delete_oldest(largest)

    def get(self, tenant: str, name: str, now_s: float) -> bytes:
        """Returns the data, which is empty if there is none."""
        entry = self._entries[tenant].get(name) if tenant in self._entries else None
        return entry.data if entry and now_s < entry.expires_s else b""

    def delete(self, tenant: str, name: str) -> None:
        if tenant in self._entries and (entry := self._entries[tenant].pop(name, None)):
            self._bytes[tenant] -= len(entry.data) + _BYTES_PER_ENTRY
            if not self._entries[tenant]:
                del self._entries[tenant], self._bytes[tenant]

    def expire(self, now_s: float) -> None:
        """Frees what has outlived its time."""
        for tenant, entries in list(self._entries.items()):
            while entries and next(iter(entries.values())).expires_s <= now_s:
                self._delete_oldest(tenant)

    def _delete_oldest(self, tenant: str) -> None:
        self.delete(tenant, next(iter(self._entries[tenant])))
