"""Sweeps and percentiles, on a queue whose waits can be worked out by hand."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from shoal.cli.results import describe_run, describe_tuning
from shoal.loadtest.generator.outcomes import Outcome, summarise
from shoal.loadtest.generator.runs import LoadRun
from shoal.loadtest.generator.sweeps import sweep
from shoal.loadtest.perf_sim.costs import Costs
from shoal.loadtest.records import parse_record, read_record, write_record
from shoal.loadtest.reports.pages import runs_page, tuning_page
from shoal.loadtest.reports.tables import figures
from shoal.loadtest.tuning.results import Tuning
from shoal.services.capacity.model import LatencyTargets
from shoal.services.infra.errors import ShoalError

STORED = Path(__file__).parents[1] / "stored"
BASE = read_record(STORED / "loadtest-1.json", LoadRun)
SERVICE_S = 0.2  # of each request, one at a time, so 5 a second is the most that can be kept up


def queued(rate, ttft_target_s, count=100):
    outcomes, free_s, targets = [], 0.0, LatencyTargets(ttft_target_s, 1)
    for at_s in (index / rate for index in range(count)):
        free_s = max(free_s, at_s) + SERVICE_S
        outcomes.append(Outcome(at_s, 1, status="ok", ttft_s=free_s - at_s, total_s=free_s - at_s))
    summary = summarise(outcomes, targets)
    return replace(BASE, offered_rate=rate, targets=targets, summary=summary, requests=outcomes)


def swept(first_rate, ttft_target_s, before=lambda rate, stop: None):
    stop = asyncio.Event()

    async def run_at(rate, targets):
        before(rate, stop)
        return replace(queued(rate, ttft_target_s), interrupted=stop.is_set())

    return asyncio.run(sweep(run_at, first_rate, 0.9, stop))


@pytest.mark.parametrize("first_rate", [1, 30])
def test_a_sweep_finds_the_highest_rate_to_a_tenth(first_rate, tmp_path):
    done = swept(first_rate, 0.21)
    assert 5 / 1.1 < done.sweep.highest_rate == done.offered_rate < 5.01
    write_record(tmp_path / "a.json", done)
    assert read_record(tmp_path / "a.json", LoadRun) == done
    assert b"targets missed" in runs_page([done], ["a"])


def test_loose_targets_do_not_hide_a_growing_queue():
    done = swept(1, 1000)
    assert 5 <= done.sweep.highest_rate <= 5.5
    assert "queue grew" in describe_run(done)


def test_an_interrupted_sweep_keeps_its_finished_steps():
    done = swept(1, 1, lambda rate, stop: rate == 4 and stop.set())
    assert (done.interrupted, [step.rate for step in done.sweep.steps]) == (True, [1, 2])
    assert "no higher rate was tried" in figures(done)["Highest rate"]


def test_a_server_that_fails_ends_the_sweep_with_what_it_has():
    def fail(rate, stop):
        if rate == 4:
            raise ShoalError("it is gone")

    done = swept(1, 1, fail)
    assert done.sweep.highest_rate == 2
    assert done.warnings[-1] == "the sweep ended early, at 4 requests a second: it is gone"


@pytest.mark.parametrize(
    ("count", "text"),
    [
        (1, "200 ms; p50 needs 2 samples"),
        (9, "p50 200 ms; p90 needs 10 samples"),
        (15, "p50 200 ms, p90 200 ms; p99 needs 100 samples"),
        (100, "p50 200 ms, p90 200 ms, p99 200 ms"),
    ],
)
def test_a_percentile_is_shown_only_with_samples_for_it(count, text):
    assert figures(queued(1, 1, count))["First token"] == text


def test_a_load_test_stored_without_its_counts_of_samples_opens():
    assert (BASE.summary.ok, BASE.summary.ttft_s.samples, BASE.sweep) == (15, None, None)
    assert figures(BASE)["First token"].endswith("p99 needs 100 samples")


def test_a_tuning_stored_without_an_exact_split_opens_with_its_costs():
    path = STORED / "tune-1.json"
    tuning, stored = read_record(path, Tuning), json.loads(path.read_text())
    assert stored["advice"] in " ".join(describe_tuning(tuning).split())
    assert b"colocated" in tuning_page(tuning)
    assert parse_record(stored["costs"], Costs, path) == tuning.costs
