"""Workers that fall silent, drain, or outlive a scheduler; and requests that are tried again."""

import pytest

from shoal.services.infra.errors import ShoalError, UnavailableError
from shoal.services.scheduler.core.attempts import Attempts
from shoal.services.scheduler.core.messages import PlacementRequest, WorkerInfo, WorkerLoad
from support.scheduling import Cluster


def test_a_silent_worker_first_gets_no_work_and_is_then_given_up_on():
    cluster = Cluster(decodes=("d1", "d2"))
    assert cluster.wait(6, beating=("p1", "d2")) == []
    assert {cluster.place(10).decode for _ in range(3)} == {"d2"}
    assert cluster.wait(5, beating=("p1", "d2")) == ["d1"]


def test_a_draining_worker_gets_no_work():
    cluster = Cluster(prefills=("p1", "p2"))
    cluster.beat("p1", draining=True)
    assert {cluster.place(1000).prefill for _ in range(2)} == {"p2"}


def test_load_from_an_earlier_scheduler_lasts_as_long_as_the_worker_reports_it():
    cluster = Cluster(max_batch=1)
    cluster.beat("d1", shares=[WorkerLoad("before-1", 500)])
    name = cluster.submit(10)
    cluster.beat("d1", shares=[WorkerLoad("before-1", 500)])
    assert name not in cluster.decided
    cluster.beat("d1")
    assert name in cluster.decided


def test_a_worker_that_joins_again_keeps_its_load():
    cluster = Cluster(max_batch=1)
    running = cluster.submit(1000)
    cluster.wait(11)
    for name in ("p1", "d1"):
        cluster.join(name)
    waiting = cluster.submit(10)
    assert (waiting in cluster.decided, cluster.core.fleet.workers["p1"].tokens) == (False, 1000)
    cluster.end(running)
    assert waiting in cluster.decided


def test_a_request_may_end_after_its_workers_have_gone():
    cluster = Cluster()
    name = cluster.submit(1000)
    assert sorted(cluster.wait(11)) == ["d1", "p1"]
    cluster.end(name)
    assert not cluster.core.tickets


def test_a_worker_that_differs_is_refused_by_the_field():
    with pytest.raises(ShoalError, match="block_size: a decode worker has 32"):
        Cluster().core.join(WorkerInfo("d2", "decode", {"block_size": "32"}, frozenset(), 1), 0)


def test_a_resumed_answer_waits_for_a_prefill_worker_but_not_for_ever():
    cluster = Cluster()
    cluster.core.fleet.leave("p1", cluster.now_s)
    name = cluster.submit(400, recipes=["fast"], retry=True, insist=True)
    assert cluster.place(10, recipes=["fast"], retry=True, insist=True).recipe == "exact"
    assert cluster.place(1000, recipes=["fast"]).recipe == "exact"
    cluster.wait(59, beating=["d1"])
    assert name not in cluster.decided
    cluster.wait(2, beating=["d1"])
    assert cluster.decided[name].recipe == "exact"


def test_a_resumed_answer_waits_for_workers_to_pair_again():
    cluster = Cluster()
    cluster.beat("d1", links={"p1": None})
    name = cluster.submit(1000, recipes=["fast"], retry=True, insist=True)
    cluster.beat("d1")
    assert cluster.decided[name].recipe == "fast"


@pytest.mark.parametrize(("tokens_between", "failures"), [(0, 4), (1, 12)])
def test_a_request_that_keeps_killing_workers_is_given_up_on(tokens_between, failures):
    attempts = Attempts(PlacementRequest("a", 10, 0, ["exact"], {}, 1), 1000, deterministic=False)
    for number in range(failures - 1):
        attempts.failed(f"d{number}", "it died")
        for _ in range(tokens_between):
            attempts.heard(5, "exact", 0)
    with pytest.raises(UnavailableError, match=f"workers failed {failures} times"):
        attempts.failed("d", "it died")


def test_an_answer_with_no_limit_never_reserves_the_context():
    first = PlacementRequest("a", 10, 0, ["exact"], {}, 1)
    attempts = Attempts(first, 100_000, deterministic=False, is_open_ended=True)
    assert (attempts.answer_tokens, attempts.placement_request(1).max_tokens) == (256, 1024)
    for _ in range(500):
        attempts.heard(5, "exact", 0)
    attempts.preempted()
    assert (attempts.answer_tokens, attempts.placement_request(1).max_tokens) == (2024, 1024)
