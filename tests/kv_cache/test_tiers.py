"""One contract for every cache tier, and the prefix cache that stacks them."""

import asyncio
import threading

import pytest
import torch

from shoal.services.infra.errors import UnavailableError
from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.prefix_cache import PrefixCache, load_all
from shoal.services.kv_cache.store import PageStore
from shoal.services.kv_cache.threads import CopyThread

CPU, PAGE_BYTES, PAGES = torch.device("cpu"), 16, 2
BLOCK_BYTES = PAGES * PAGE_BYTES
ANYONE = Owner()


def device_tier(blocks, catalog):
    return PageStore(blocks * BLOCK_BYTES, PAGE_BYTES, CPU, catalog)


def host_tier(blocks, catalog):
    return PageStore(blocks * BLOCK_BYTES, PAGE_BYTES, CPU, catalog, CopyThread("host tier", CPU))


def keys_of(numbers):
    return [("form", bytes([number])) for number in numbers]


def pages_of(keys):
    """Every word of every block is different."""
    return torch.stack([100 * key[1][0] + torch.arange(4).view(PAGES, 2) for key in keys])


def reader(keys):
    return lambda indexes: pages_of([keys[index] for index in indexes])


def store(cache, numbers, owner=ANYONE, **options):
    keys = keys_of(numbers)
    return cache.store(keys, PAGES, owner, reader(keys), **options)


def load(cache, numbers):
    """Returns the number of blocks loaded, having checked their bytes."""
    keys, written = keys_of(numbers), {}
    count = cache.load(
        keys, lambda ids, pages: written.update(zip(ids, pages, strict=True))
    ).result()
    assert all(written[index].equal(pages_of(keys)[index]) for index in range(count))
    return count


def held(cache):
    return [number for number in range(20) if cache.look_up(*keys_of([number]))]


@pytest.fixture
def catalog():
    return KeyCatalog()


@pytest.fixture(params=[device_tier, host_tier])
def tier(request, catalog):
    return request.param(4, catalog)


def test_blocks_come_back_unchanged_up_to_the_first_that_is_missing(tier, catalog):
    store(tier, [0, 1])
    store(tier, [3])
    assert [load(tier, numbers) for numbers in ([0, 1], [1, 2, 3], [2, 3], [])] == [2, 1, 0, 0]
    assert (held(tier), tier.used_bytes) == ([0, 1, 3], 3 * BLOCK_BYTES)
    assert catalog.news(10) == (keys_of([0, 1, 3]), [])


def test_a_store_reads_only_the_missing_blocks_and_stops_when_the_tier_is_full(tier):
    keys, asked = keys_of(range(6)), []
    store(tier, [0, 1])
    tier.store(keys, PAGES, ANYONE, lambda ids: asked.extend(ids) or reader(keys)(ids)).result()
    assert (asked, load(tier, range(6))) == ([2, 3], 4)


def test_the_least_recently_used_prompt_loses_its_end_first_and_a_load_is_a_use(tier):
    store(tier, [0, 1])
    store(tier, [10, 11])
    load(tier, [0, 1])
    store(tier, [5]).result()
    assert held(tier) == [0, 1, 5, 10]


def test_kept_blocks_are_not_evicted_and_outlast_the_new_ones(tier):
    store(tier, [0, 1, 2])
    store(tier, [10, 11], keep=keys_of([0, 1, 2])).result()
    assert held(tier) == [0, 1, 2, 10]
    store(tier, [5]).result()
    assert held(tier) == [0, 1, 2, 5]


def test_a_tenant_at_its_quota_evicts_only_its_own_blocks(tier):
    capped = Owner("capped", 2 * BLOCK_BYTES)
    store(tier, [0])
    store(tier, [10, 11, 12], capped)
    store(tier, [15], capped).result()
    assert held(tier) == [0, 10, 15]


def test_evicted_blocks_are_spilled_before_they_are_overwritten(tier):
    below = host_tier(4, KeyCatalog())

    def spill(evicted, read):
        return below.store([block.key for block in evicted], PAGES, ANYONE, read)

    store(tier, [0, 1, 2, 3])
    store(tier, [10, 11], spill=spill).result()
    assert (held(tier), load(below, [2, 3])) == ([0, 1, 10, 11], 2)


def test_a_failed_store_adds_nothing_and_leaves_no_block_pinned(tier):
    store(tier, [0])
    with pytest.raises(ZeroDivisionError):
        tier.store(keys_of([0, 1]), PAGES, ANYONE, lambda _: 1 / 0).result()
    assert held(tier) == [0]
    store(tier, [10, 11, 12, 13])
    assert load(tier, [10, 11, 12, 13]) == 4


@pytest.fixture
def stack(catalog):
    tiers = {"device": device_tier(2, catalog), "host": host_tier(3, catalog)}
    return PrefixCache(catalog, BlockManager(2, BLOCK_BYTES, catalog.notice), tiers)


def test_a_prefix_is_loaded_from_whichever_tiers_have_it(stack):
    store(stack, [0, 1]).result()
    store(stack, [2, 3]).result()
    store(stack, [1]).result()
    assert (load(stack, range(5)), len(stack.catalog)) == (4, 4)
    assert [stack.used_bytes(memory) // BLOCK_BYTES for memory in ("device", "host")] == [2, 3]
    with pytest.raises(UnavailableError, match="has left the prefix cache"):
        load_all(stack, keys_of([3, 4]), lambda indexes, pages: None)


def test_what_the_pool_evicts_is_saved_while_the_event_loop_goes_on(catalog):
    pool, keys = BlockManager(2, BLOCK_BYTES, catalog.notice), keys_of([0, 1])
    cache = PrefixCache(catalog, pool, {"host": host_tier(3, catalog)})
    for key in keys:
        pool.put(key, pool.take(1)[0], ANYONE)
    pool.unpin(keys)
    assert (held(cache), cache.used_bytes("device")) == ([0, 1], 2 * BLOCK_BYTES)
    evicted, gate = pool.take(2)[1], threading.Event()

    def read(indexes):
        assert gate.wait(30)
        return pages_of([evicted[index].key for index in indexes])

    async def spill():
        spilling = cache.spill(evicted, read, PAGES)
        assert not spilling.cancel()
        asyncio.get_running_loop().call_soon(gate.set)
        await asyncio.wrap_future(spilling)

    asyncio.run(spill())
    assert (load(cache, [0, 1]), cache.used_bytes("device")) == (2, 0)
