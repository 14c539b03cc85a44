"""An agent's conversations, sent to a real service."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import pytest

from shoal.loadtest.generator.runs import LoadRun, Trial, run_load
from shoal.loadtest.generator.servers import TargetServer
from shoal.loadtest.records import read_record, write_record
from shoal.loadtest.reports.tables import compare
from shoal.loadtest.traffic.lengths import scaled
from shoal.loadtest.traffic.workloads import workload
from shoal.services.gateway.frontend import Frontend
from support.services import LocalService

PAUSE_S = 0.1


@pytest.fixture(scope="module")
def service(tiny):
    with LocalService(tiny, prefill=0) as running:
        yield running


@pytest.mark.parametrize("route", ["address", "url"])
def test_a_turn_waits_for_the_last_answer_holds_it_and_is_reported(
    service, route, tmp_path, monkeypatch
):
    sent, stream = [], Frontend.stream
    monkeypatch.setattr(Frontend, "stream", lambda *given: sent.append(given[1]) or stream(*given))
    load = scaled(workload("tool-loops", 17, 0), 0.25, 0.1)
    turns = [replace(one, turn=replace(one.turn, pause_s=PAUSE_S)) for one in load.requests[::8]]
    server = TargetServer(getattr(service, route))
    trial = Trial(server, load.with_requests(turns), ttft_target_s=60, tbt_target_s=60)
    run = asyncio.run(run_load(trial, lambda *given: None, asyncio.Event()))

    assert [(one.turn, one.status) for one in run.requests] == [(1, "ok"), (2, "ok"), (3, "ok")]
    for before, after in pairwise(run.requests):
        assert after.at_s >= before.at_s + before.total_s + PAUSE_S
        assert after.cached_tokens > before.prompt_tokens - 16
    *_, second, third = sent
    assert list(third.messages[:4]) == list(second.messages)
    answer = service.generate(
        messages=second.messages, max_tokens=second.max_tokens, ignore_eos=True
    )
    assert third.messages[4].content == answer.text

    write_record(tmp_path / "run.json", run)
    runs = [run, read_record(tmp_path / "run.json", LoadRun)]
    [(_, ours, theirs)] = [row for row in compare(runs, ["a", "b"]).rows if row[0] == "Turn 3"]
    assert ours == theirs
    assert ours.endswith(f"{run.turns[3].hit_rate:.1%} cached")
