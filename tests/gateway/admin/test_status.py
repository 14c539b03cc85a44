"""What `shoal status` shows of the last minute, and of the queue."""

import re
from concurrent.futures import ThreadPoolExecutor

from shoal.cli.status import describe
from shoal.services.gateway.admin.recent import RecentCounts
from shoal.services.recipes.prefill import Prefiller
from support.faults import gate_before
from support.models import SHALLOW, TOKENS
from support.services import LocalService, failure_of, wait_until


def test_status_shows_the_queue_at_its_pool_and_then_errors_tokens_and_recipes(tiny, monkeypatch):
    computing = gate_before(monkeypatch, Prefiller, "advance")
    with LocalService(tiny, SHALLOW, chunk_tokens=64) as service, ThreadPoolExecutor(4) as pool:
        computing.shut()
        asked = [
            pool.submit(service.generate, token_ids=TOKENS[at:][:200], recipe=name, max_tokens=1)
            for at, name in enumerate(["fast", "fast", "fast", "exact"])
        ]
        wait_until(lambda: service.status()["scheduler"]["waiting_requests"] == 2)
        queued = describe(service.status())
        computing.open()
        for one in asked:
            one.result()
        failure_of(service.generate, prompt="a", recipe="unknown")
        status = service.status()
    assert "2 queued (2 for a prefill worker)" in queued
    assert re.search(r"^prefill +1 of 1 +\d+% +\d +2 ", queued, re.MULTILINE)
    assert "tokens a second; errors: 1 invalid; served by fast 75%, exact 25%" in describe(status)
    assert 4 / 60 <= status["recent"]["output_tokens_per_s"] <= 4


def test_a_rate_covers_only_the_window_or_as_much_of_it_as_has_passed():
    counts = RecentCounts(60, now_s=1000)
    for tenth in range(200):
        counts.count("a", 1000 + tenth / 10)
    assert [counts.per_second(now_s) for now_s in (1020, 1070, 1081)] == [10, 100 / 60, 0]
