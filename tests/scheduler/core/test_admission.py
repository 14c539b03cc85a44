"""Who is refused, who goes next, and under which recipe."""

from collections import Counter

import pytest

from shoal.services.infra.errors import InvalidRequestError, OverloadedError, UnavailableError
from support.scheduling import RECIPES, Cluster


def serve_in_turn(cluster, owners, count):
    """Ends the oldest placed request, so many times. Returns whose they were."""
    served = []
    for _ in range(count):
        name = next(name for name in cluster.decided if name in owners)
        served.append(owners.pop(name))
        cluster.end(name)
    return served


def test_tenants_of_a_tier_get_equal_work_however_much_they_ask_for():
    cluster = Cluster()
    owners = {cluster.submit(2500, "a"): "a" for _ in range(100)}
    owners |= {cluster.submit(7500, "b"): "b" for _ in range(20)}
    assert Counter(serve_in_turn(cluster, owners, 42)[2:]) == {"a": 30, "b": 10}


def test_a_higher_tier_gets_more_and_a_lower_one_still_gets_some():
    cluster = Cluster()
    owners = {cluster.submit(2500, tenant): tenant for tenant in ["a"] * 50 + ["gold"] * 50}
    served = serve_in_turn(cluster, owners, 52)[2:]
    assert (served[0], Counter(served)) == ("gold", {"gold": 40, "a": 10})


def test_a_short_prompt_passes_any_number_of_long_ones():
    cluster = Cluster()
    long = [cluster.place(8000) for _ in range(20)]
    assert sum(placement is not None for placement in long) == 2
    assert cluster.place(300).prefill == cluster.place(1500).prefill == "p1"


def test_small_requests_cannot_keep_a_large_one_from_a_decode_worker():
    cluster = Cluster(capacity=1000)
    running = [cluster.submit(100) for _ in range(4)]
    large = cluster.submit(950)
    for _ in range(20):
        cluster.now_s += 0.1
        running.append(cluster.submit(100))
        cluster.end(running.pop(0))
    assert large in cluster.decided


def test_auto_gives_up_quality_as_the_load_grows_and_takes_it_back():
    """A prompt takes 4 s exactly, about 2.7 s balanced and 1.4 s fast. The target is 10 s."""
    cluster = Cluster()
    names = [cluster.submit(4000, "timed", tuple(RECIPES)) for _ in range(2)]
    other = [cluster.submit(3000, "timed", tuple(RECIPES)) for _ in range(3)]
    for name in names + other:
        cluster.end(name)
    recipes = [cluster.decided[name].recipe for name in names + other]
    assert recipes == ["exact", "exact", "fast", "fast", "fast"]
    cluster.submit(7000)
    assert cluster.place(4000, "timed", tuple(RECIPES)).recipe == "balanced"
    cluster.wait(5, beating=("p1", "d1"))
    assert cluster.place(1000, "timed", tuple(RECIPES)).recipe == "exact"


def test_a_full_service_refuses_until_a_request_ends():
    cluster = Cluster(decodes=("d1", "d2"), max_requests=2)
    names = [cluster.submit(10) for _ in range(4)]
    with pytest.raises(OverloadedError, match="the queue is full"):
        cluster.submit(10)
    assert cluster.place(10, retry=True) is not None
    for name in names[:2]:
        cluster.end(name)
    assert cluster.place(10) is not None


def test_the_queues_bound_shrinks_when_a_decode_worker_leaves():
    cluster = Cluster(decodes=("d1", "d2"), max_requests=2)
    cluster.core.fleet.leave("d2", cluster.now_s)
    for _ in range(2):
        cluster.submit(10)
    with pytest.raises(OverloadedError, match="the queue is full"):
        cluster.submit(10)


def test_a_full_queue_refuses_the_tenant_that_fills_it():
    cluster = Cluster(max_requests=6)
    flood = [cluster.submit(4000, "a") for _ in range(6)]
    cluster.submit(4000, "b")
    assert isinstance(cluster.decided[flood[-1]], OverloadedError)
    with pytest.raises(OverloadedError):
        cluster.submit(4000, "a")


def test_a_request_that_loses_its_place_is_not_charged():
    cluster = Cluster(max_requests=4, max_batch=1)
    names = [cluster.submit(tokens, "metered") for tokens in (10, 10, 10, 9000)]
    cluster.submit(10, "b")
    cluster.end(names[0])
    cluster.submit(10, "metered")
    assert isinstance(cluster.decided[names[-1]], OverloadedError)


def test_a_request_that_would_wait_past_its_deadline_is_refused_at_once():
    cluster = Cluster()
    for _ in range(5):
        cluster.submit(4000)
    with pytest.raises(OverloadedError, match=r"would wait about 20\.0 s") as caught:
        cluster.submit(4000, timeout_s=15)
    assert caught.value.retry_after_s == 5
    cluster.submit(4000, "gold", timeout_s=15)


def test_a_rate_limit_allows_a_minutes_worth_at_once_and_then_refills():
    cluster = Cluster()
    for _ in range(2):
        cluster.submit(4000, "metered")
    with pytest.raises(OverloadedError, match="6000 prompt tokens a minute") as caught:
        cluster.submit(10, "metered")
    assert caught.value.retry_after_s == 20
    cluster.wait(20.1, beating=("p1", "d1"))
    cluster.submit(10, "metered")


def test_an_output_quota_sets_aside_what_open_requests_may_use_and_charges_what_they_did():
    cluster = Cluster()
    first, second = (cluster.submit(10, "terse", max_tokens=60) for _ in range(2))
    cluster.core.answered(first, 30, cluster.now_s)
    with pytest.raises(OverloadedError, match="open requests may yet use 90;"):
        cluster.submit(10, "terse", max_tokens=1)
    cluster.end(first)
    cluster.submit(10, "terse", max_tokens=10)  # which takes the last of the 100
    with pytest.raises(OverloadedError, match="open requests may yet use 70;"):
        cluster.submit(10, "terse", max_tokens=1)
    cluster.end(second)
    cluster.submit(10, "terse", max_tokens=1)


def test_a_calls_answers_are_reserved_together_from_the_first_to_arrive():
    cluster = Cluster()
    call = {"max_tokens": 30, "sibling_tokens": 60}
    names = [cluster.submit(10, "terse", batch="one", **call)]
    for _ in range(2):
        with pytest.raises(OverloadedError, match="may yet use 150;"):
            cluster.submit(10, "terse", batch="two", **call)
        names.append(cluster.submit(10, "terse", batch="one", **call))
    for name in names:
        cluster.end(name)
    cluster.end(cluster.submit(10, "terse", batch="two", **call))  # whose others never come
    cluster.submit(10, "terse", batch="three", max_tokens=99, sibling_tokens=99)
    with pytest.raises(InvalidRequestError, match="may use 200 tokens in all"):
        cluster.submit(10, "terse", batch="four", max_tokens=100, sibling_tokens=100)


def test_without_a_decode_worker_new_requests_are_refused_and_old_ones_wait_a_while():
    cluster = Cluster()
    cluster.core.fleet.leave("d1", cluster.now_s)
    with pytest.raises(UnavailableError, match="no decode worker is running"):
        cluster.submit(10)
    name = cluster.submit(10, retry=True)
    cluster.wait(59)
    assert name not in cluster.decided
    cluster.wait(2)
    assert isinstance(cluster.decided[name], UnavailableError)
