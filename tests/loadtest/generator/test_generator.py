"""Against a server that misbehaves on request. A request's answer length says how."""

import asyncio
import json
import time
from html.parser import HTMLParser

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from shoal.cli.results import describe_run
from shoal.loadtest.generator.callers import CallOptions
from shoal.loadtest.generator.outcomes import Gaps
from shoal.loadtest.generator.runs import LoadRun, Trial, run_load
from shoal.loadtest.generator.servers import TargetServer
from shoal.loadtest.records import read_record, write_record
from shoal.loadtest.reports.pages import runs_page
from shoal.loadtest.traffic.planned import Load, PlannedCall

HOSTILE = "<script>alert(1)</script>\x1b[2J $\\bad$ {{ 7 * 7 }}"
PLAIN, REFUSES, ERRS, BREAKS_OFF, BABBLES, HANGS, SLOW_START, BLOCKS, GATHERS, SHORT = range(2, 12)
EMPTY, STALLS, WHOLE = range(12, 15)


class Mock:
    def __init__(self):
        self.open = self.most_open = 0
        self.keys = []
        self.hanging = asyncio.Event()
        self.gathering = asyncio.Barrier(5)

    async def answer(self, request):
        self.keys.append(request.headers.get("Authorization"))
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._answer(request, (await request.json())["max_tokens"])
        finally:
            self.open -= 1

    async def _answer(self, request, how):
        if how == REFUSES:
            return web.json_response({"error": {"message": HOSTILE}}, status=429)
        if how == WHOLE:
            return web.json_response({"choices": [{"message": {"content": "."}}]})
        response = web.StreamResponse()
        await response.prepare(request)

        async def send(event):
            await response.write(f": ping\r\n\r\ndata:{json.dumps(event)}\r\n\r\n".encode())

        await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        await asyncio.sleep(0.3 if how == SLOW_START else 0.01)
        if how == BLOCKS:
            time.sleep(1)  # noqa: ASYNC251 - it stalls the generator, which shares this loop
        if how == GATHERS:
            await self.gathering.wait()
        if how == HANGS:
            self.hanging.set()
            await asyncio.Future()
        await send({"choices": [{"delta": {"content": "several tokens"}}]})
        if how == STALLS:
            await asyncio.sleep(1)
            self.hanging.set()
            await asyncio.Future()
        if how in (ERRS, BABBLES):
            await send({"error": {"message": HOSTILE}} if how == ERRS else ["?"])
        if how != BREAKS_OFF:
            await send({"choices": [{"delta": {"content": "."}, "finish_reason": "length"}]})
            await send(
                {"choices": [], "usage": {"completion_tokens": {SHORT: 3, EMPTY: 0}.get(how, how)}}
            )
        return response


def run(*requests, mock=None, interrupt=False, keys=None, **options):
    mock = mock or Mock()

    async def go():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", mock.answer)
        planned = [
            one if isinstance(one, PlannedCall) else PlannedCall(0, 5, one) for one in requests
        ]
        async with TestServer(app, host="127.0.0.1") as server:
            address, manner = (
                f"http://127.0.0.1:{server.port}",
                CallOptions(chat=True, keys=keys or {}),
            )
            given = {"ttft_target_s": 100, "tbt_target_s": 100, "timeout_s": 60} | options
            trial = Trial(
                TargetServer(address, model=HOSTILE), Load(HOSTILE, planned), manner, **given
            )
            return await run_load(
                trial, lambda *_: None, mock.hanging if interrupt else asyncio.Event()
            )

    return asyncio.run(go())


def test_refusals_and_errors_are_misses():
    done = run(PLAIN, REFUSES, ERRS, BREAKS_OFF, BABBLES, HANGS, EMPTY, WHOLE, timeout_s=3)
    assert [one.status for one in done.requests] == ["ok", "refused", *["failed"] * 6]
    assert done.requests[3].error == "the stream ended before the answer did"
    assert done.requests[6].error == "the answer was empty"
    assert done.requests[7].error.endswith("sent its answer whole, not as a stream")
    assert (done.summary.good, done.summary.attainment) == (1, 1 / 8)
    assert done.summary.goodput == pytest.approx(1 / done.summary.duration_s)


def test_a_chunk_with_only_the_role_is_not_the_first_token():
    done = run(SLOW_START, ttft_target_s=0.25)
    assert (done.summary.ok, done.summary.good, done.requests[0].output_tokens) == (
        1,
        0,
        SLOW_START,
    )


def test_open_loop_requests_wait_for_no_answer():
    assert run(*[PlannedCall(0.01 * n, 5, GATHERS) for n in range(5)]).summary.ok == 5


def test_a_fixed_concurrency_is_reached_and_never_passed():
    mock = Mock()
    assert run(*[GATHERS] * 15, mock=mock, concurrency=5).summary.ok == 15
    assert mock.most_open == 5


def test_a_late_send_counts_in_the_latency_and_is_warned_of():
    done = run(BLOCKS, PlannedCall(0.9, 5, PLAIN), PlannedCall(0.91, 5, SHORT))
    late = done.requests[1]
    assert late.ttft_s > late.lag_s > 0.1
    assert [warning.split(":")[0].split(",")[0] for warning in done.warnings] == [
        "the generator fell behind",
        "1 answers ended early",
    ]


def test_an_interruption_keeps_what_was_measured():
    done = run(
        PlannedCall(0, 5, PLAIN),
        PlannedCall(0, 5, HANGS),
        PlannedCall(50, 5, PLAIN),
        concurrency=1,
        interrupt=True,
    )
    assert done.interrupted
    assert [one.status for one in done.requests] == ["ok", "unfinished"]
    assert done.summary.attainment == 1


def test_a_stream_that_had_stalled_before_an_interruption_is_a_miss():
    done = run(PLAIN, STALLS, concurrency=1, interrupt=True, tbt_target_s=0.5)
    assert (done.summary.unfinished, done.summary.attainment) == (1, 0.5)


def test_each_tenant_sends_its_own_key():
    mock = Mock()
    requests = [PlannedCall(0, 5, PLAIN, tenant) for tenant in "ab"]
    done = run(*requests, mock=mock, keys={"a": "A", "": "other"}, concurrency=1)
    assert mock.keys[1:] == ["Bearer A", "Bearer other"]
    assert {name: summary.ok for name, summary in done.tenants.items()} == {"a": 1, "b": 1}


def test_text_from_a_trace_or_a_server_stays_text(tmp_path):
    done = run(PlannedCall(0, 5, PLAIN, HOSTILE), REFUSES, ERRS)
    write_record(tmp_path / "run.json", done)
    assert read_record(tmp_path / "run.json", LoadRun) == done

    tags, texts, sources = set(), [], []

    class Page(HTMLParser):
        handle_data = texts.append

        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            sources.extend(value for name, value in attributes if name in ("src", "href"))

    Page().feed(runs_page([done, done], [HOSTILE, "other"]).decode())
    assert "script" not in tags
    assert sum(HOSTILE in text for text in texts) >= 6
    assert sources
    assert all(source.startswith("data:image/") for source in sources)
    assert "\x1b" not in describe_run(done)


def test_gaps_keep_their_percentiles():
    gaps = Gaps()
    for step in range(1, 1001):
        gaps.add(step / 1000)
    assert list(vars(gaps.spread()).values()) == pytest.approx(
        [0.5005, 0.5, 0.9, 0.99, 1000], rel=0.005
    )
