"""Stored responses are bounded in time and size, and one tenant cannot push out another's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.services.scheduler.core import responses
from shoal.services.scheduler.core.responses import LIFETIME_S, ResponseStore


def test_a_response_is_its_tenants_alone_and_expires():
    store = ResponseStore()
    store.put("one", "id", b"data", 0)
    assert (store.get("one", "id", LIFETIME_S - 1), store.get("two", "id", 0)) == (b"data", b"")
    assert store.get("one", "id", LIFETIME_S) == b""
    store.expire(LIFETIME_S)
    assert store.get("one", "id", 0) == b""


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 9000)), max_size=30))
def test_the_bounds_hold_and_a_modest_tenant_keeps_its_own(puts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(responses, "TENANT_BYTES", 20_000)
        patch.setattr(responses, "TOTAL_BYTES", 40_000)
        store = ResponseStore()
        store.put("modest", "id", b"data", 0)
        for at, (tenant, size) in enumerate(puts):
            store.put(tenant, str(at), bytes(size), 0)
            assert len(store.get(tenant, str(at), 0)) == size
    held = [sum(len(store.get(one, str(at), 0)) for at in range(len(puts))) for one in "abc"]
    assert (max(held) <= 20_000, sum(held) <= 40_000) == (True, True)
    assert store.get("modest", "id", 0) == b"data"
