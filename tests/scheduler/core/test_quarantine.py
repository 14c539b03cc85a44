"""Of the requests on a worker that dies, the guilty one is found, and the others go on."""

import pytest

from shoal.services.infra.errors import InvalidRequestError, UnavailableError
from shoal.services.scheduler.core.quarantine import VERDICT_S
from support.scheduling import Cluster

DEADLY = b"deadly"


def retry(cluster, fingerprint, tokens=10, **fields):
    return cluster.submit(tokens, retry=True, suspect=True, fingerprint=fingerprint, **fields)


def answer(cluster, name):
    cluster.core.answered(name, 1, cluster.now_s)
    cluster.decide()


def crash(cluster, name, role="decode"):
    """Kills a worker of this attempt, which the gateway notices before the scheduler does."""
    worker = getattr(cluster.decided[name], role)
    cluster.end(name)
    cluster.core.fleet.leave(worker, cluster.now_s)
    cluster.decide()


def test_each_worker_tries_one_suspect_at_a_time_and_still_takes_new_requests():
    cluster = Cluster(decodes=("d1", "d2"))
    first, second, third = (retry(cluster, bytes([number])) for number in range(3))
    assert (cluster.decided[first].decode, cluster.decided[second].decode) == ("d1", "d2")
    assert third not in cluster.decided
    assert all(cluster.place(10) for _ in range(5))
    answer(cluster, second)
    assert cluster.decided[third].decode == "d2"


def test_copies_of_a_request_on_trial_wait_and_hold_up_no_other():
    cluster = Cluster(decodes=("d1", "d2"))
    first, sibling = retry(cluster, DEADLY), retry(cluster, DEADLY)
    resent = cluster.submit(10, fingerprint=DEADLY)
    assert retry(cluster, b"other") in cluster.decided
    assert not {sibling, resent} & cluster.decided.keys()
    answer(cluster, first)
    answer(cluster, sibling)
    assert {sibling, resent} <= cluster.decided.keys()


def test_a_request_that_crashes_its_trial_runs_alone_and_is_then_refused_for_a_while():
    cluster = Cluster(decodes=("d1", "d2"))
    crash(cluster, retry(cluster, DEADLY))
    cluster.submit(10)
    isolated = retry(cluster, DEADLY)
    assert isolated not in cluster.decided
    cluster.join("d3")
    assert cluster.decided[isolated].decode == "d3"
    assert {cluster.place(10).decode for _ in range(5)} == {"d2"}
    crash(cluster, isolated)
    with pytest.raises(InvalidRequestError, match="crashed a worker that was running nothing else"):
        cluster.submit(10, fingerprint=DEADLY)
    cluster.wait(VERDICT_S, beating=("p1", "d2"))
    assert cluster.place(10, fingerprint=DEADLY)


def test_an_isolated_request_that_makes_a_token_is_cleared():
    cluster = Cluster()
    crash(cluster, retry(cluster, b"unlucky"))
    other, isolated = retry(cluster, b"other"), retry(cluster, b"unlucky")
    cluster.join("d2")
    assert (isolated in cluster.decided, other in cluster.decided) == (True, False)
    answer(cluster, isolated)
    assert other in cluster.decided
    assert cluster.place(10, fingerprint=b"unlucky")


def test_an_idle_worker_is_kept_for_an_isolated_request_while_it_pairs():
    cluster = Cluster(decodes=("d1", "d2"))
    crash(cluster, retry(cluster, DEADLY, 1000))
    cluster.submit(10)
    isolated = retry(cluster, DEADLY, 1000)
    cluster._links = {}
    cluster.join("d3")
    assert cluster.place(10).decode == "d2"
    cluster.beat("d3", links={"p1": 257})
    assert cluster.decided[isolated].decode == "d3"


def test_a_request_that_crashes_prefill_workers_is_kept_from_a_busy_decode_workers_prefill():
    cluster = Cluster()
    cluster.submit(10)
    crash(cluster, retry(cluster, DEADLY, 1000), "prefill")
    isolated = retry(cluster, DEADLY, 1000)
    assert isolated not in cluster.decided
    cluster.join("p1")
    assert cluster.decided[isolated].prefill == "p1"
    assert cluster.place(1000) is None
    crash(cluster, isolated, "prefill")
    with pytest.raises(InvalidRequestError):
        retry(cluster, DEADLY, 1000)


def test_a_trial_that_fails_on_a_live_worker_is_not_held_against_the_request():
    cluster = Cluster()
    cluster.submit(10)
    cluster.end(retry(cluster, b"unlucky"))
    again = retry(cluster, b"unlucky")
    assert again not in cluster.decided
    cluster.wait(1, beating=("p1", "d1"))
    assert again in cluster.decided


def test_a_suspect_does_not_return_to_its_worker_until_that_is_heard_from():
    cluster = Cluster()
    name = retry(cluster, b"innocent", avoid=frozenset(["d1"]))
    assert name not in cluster.decided
    cluster.wait(1, beating=("p1", "d1"))
    assert name in cluster.decided


def test_an_isolated_request_does_not_wait_for_ever_for_an_idle_worker():
    cluster = Cluster(decodes=("d1", "d2"))
    crash(cluster, retry(cluster, DEADLY))
    cluster.submit(10)
    isolated = retry(cluster, DEADLY)
    cluster.wait(61, beating=("p1", "d2"))
    assert isinstance(cluster.decided[isolated], UnavailableError)
