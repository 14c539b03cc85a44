from collections import Counter

import pytest

from shoal.loadtest.bench.figures import BenchContext
from shoal.loadtest.bench.studies import relaying
from shoal.loadtest.bench.studies.day import HOUR_S, SimulatedDay
from shoal.loadtest.bench.studies.stand_ins import stand_in_service, tiny_model
from shoal.loadtest.perf_sim.costs import Layout
from shoal.loadtest.perf_sim.script import Script
from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.loadtest.tuning.comparison import confirm
from shoal.services.config.settings import Settings
from support.costs import conditions, steady
from support.models import silently


def test_a_day_alternates_hourly_and_swings_threefold():
    scripts = [Script(steady(tokens, 5), 16) for tokens in (100, 200)]
    arrivals = list(SimulatedDay(conditions(), scripts, mean_rate=1).arrivals())
    hours = Counter((int(at_s / HOUR_S), request.prompt_tokens) for at_s, request, _ in arrivals)
    assert list(hours) == [(hour, 200 if hour % 2 else 100) for hour in range(24)]
    assert len(arrivals) == pytest.approx(24 * HOUR_S, rel=0.01)
    assert max(hours.values()) / min(hours.values()) == pytest.approx(3, rel=0.05)


def test_a_gateway_relays_every_token_of_many_streams_on_both_apis(checkpoint, tokenizer):
    """The part fails if any stream ends short."""
    bench = BenchContext(
        Settings(model=checkpoint.name), checkpoint, None, tokenizer, silently, 0, 1, ()
    )
    rows = relaying.gateway(bench, load_s=1.5, streams=50, offered=[5000]).rows
    assert list(rows) == [f"{api}, 5000 offered" for api in ("HTTP", "HTTP with tools", "gRPC")]
    assert all(row["open streams"] > 0 < row["tokens/s"] for row in rows.values())


def test_stand_ins_are_never_quicker_than_their_costs_and_cache_as_simulated(checkpoint, tmp_path):
    given, layout = conditions(), Layout(2, 2, "fast", 512)
    load = Load("", [PlannedCall(at_s, 1100, 4, "", (1,), 1024) for at_s in (0, 0.2)])
    with stand_in_service(given, layout, tiny_model(tmp_path, checkpoint)) as address:
        confirmation = confirm(given, layout, load, address, lambda done: None)
    assert (confirmation.real.ok, confirmation.real.recipes) == (2, {"fast": 2})
    assert confirmation.real.hit_rate == confirmation.simulated.hit_rate == 1024 / 2200
    assert confirmation.real.ttft_s.p99 > 0.9 * 1100 * 0.0004
