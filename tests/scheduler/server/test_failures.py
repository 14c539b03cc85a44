"""Workers and the scheduler die, freeze and return, and the answers stay the same."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import grpc
import pytest

from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.engine.decoder import Decoder
from shoal.services.recipes.prefill import Prefiller
from shoal.services.workers.decode.handoff import Handoffs
from support.faults import Proxy, gate_before
from support.models import ANSWER, SHALLOW, TOKENS
from support.services import LocalService, failure_of, tokens_of, wait_until

PROMPT = TOKENS[:400]
LONG_ANSWER = {"token_ids": PROMPT, "max_tokens": 200, "ignore_eos": True}
ROUNDING = 0.125  # a step between bfloat16's numbers from 16 to 32, where large logits lie
QUICK = {"heartbeat_timeout_s": 2, "transport": "grpc", "chunk_tokens": 100}


def fail(service, worker, how):
    if how == "freeze":
        worker.proxy.frozen = True
    else:
        service.stop(worker)


@pytest.mark.parametrize("how", ["die", "freeze"])
def test_a_prompt_is_retried_on_another_prefill_worker(
    tiny, expected, monkeypatch, slow_steps, how
):
    real_read = Handoffs._read
    with LocalService(tiny, SHALLOW, Proxy, prefill=2, **QUICK) as service:
        bystander = service.stream(**LONG_ANSWER)
        first = next(bystander)

        async def fails_after_the_first_chunk(*arguments):
            monkeypatch.setattr(Handoffs, "_read", real_read)
            pages = await real_read(*arguments)
            await asyncio.to_thread(fail, service, service.busy("prefill"), how)
            return pages

        monkeypatch.setattr(Handoffs, "_read", fails_after_the_first_chunk)
        reply = service.generate(token_ids=TOKENS[500:900], recipe="fast", **ANSWER)
        assert tokens_of([first, *bystander]) == expected(PROMPT, 200)
        service.wait_for_rest()
    assert list(reply.token_ids) == expected(TOKENS[500:900], recipe="fast")
    assert (reply.report.recipe, reply.report.retries) == ("fast", 1)


@pytest.mark.parametrize(("how", "recipe"), [("die", "exact"), ("die", "fast"), ("freeze", "fast")])
def test_a_stream_goes_on_from_another_decode_worker(tiny, slow_steps, how, recipe):
    request = LONG_ANSWER | {"recipe": recipe, "temperature": 1, "seed": 7}
    with LocalService(tiny, SHALLOW, Proxy, decode=2, **QUICK) as service:
        stream = service.stream(**request)
        replies = list(islice(stream, 20))
        fail(service, service.busy("decode"), how)
        replies += stream
        undisturbed = service.generate(**request)
    assert tokens_of(replies) == undisturbed.token_ids
    assert "".join(reply.text for reply in replies) == undisturbed.text
    assert (replies[-1].report.retries, replies[-1].usage.completion_tokens) == (1, 200)


def test_in_bfloat16_a_resumed_answer_differs_only_by_rounding(tiny, slow_steps):
    request = LONG_ANSWER | {"max_tokens": 100, "logprobs": 2}
    with LocalService(tiny, dtype="bfloat16", prefill=0, decode=2) as service:
        stream = service.stream(**request)
        replies = list(islice(stream, 5))
        service.stop(service.busy("decode"))
        replies += stream
        undisturbed = service.generate(cache_salt="cold", **request)
    assert replies[-1].report.retries == 1
    resumed = [entry.chosen for reply in replies for entry in reply.logprobs]
    for token, expected in zip(resumed, undisturbed.logprobs, strict=True):
        assert token.logprob == pytest.approx(expected.chosen.logprob, abs=ROUNDING)
        if token.token_id != expected.chosen.token_id:
            assert expected.top[0].logprob - expected.top[1].logprob <= ROUNDING
            break


def test_a_stream_waits_for_restarts_and_gets_the_same_deep_prefix(tiny, expected, slow_steps):
    prompt = TOKENS[:320] + TOKENS[-300:]
    with LocalService(tiny, SHALLOW, recipe="fast") as service:
        for last in range(3):
            service.generate(token_ids=TOKENS[:320] + [last] * 50, max_tokens=1)
        wait_until(lambda: service.workers("prefill")[0]["deep_blocks"] == 20)
        stream = service.stream(**LONG_ANSWER | {"token_ids": prompt})
        replies = list(islice(stream, 20))
        service.stop("prefill")
        service.stop("decode")
        service.add("decode")
        wait_until(lambda: service.status()["scheduler"]["waiting_requests"] == 1)
        service.add("prefill")
        replies += stream
    assert tokens_of(replies) == expected(prompt, 200, "fast", deep=320)


def test_a_stream_fails_if_no_decode_worker_comes_back(tiny, slow_steps):
    with LocalService(tiny, recovery_s=0.5) as service:
        stream = service.stream(**LONG_ANSWER)
        next(stream)
        service.stop("decode")
        assert failure_of(lambda: list(stream)) == ("UNAVAILABLE", "no decode worker is running")


def test_a_decode_worker_that_stops_just_after_placement_frees_the_prefill_worker(
    tiny, expected, monkeypatch
):
    computing = gate_before(monkeypatch, Prefiller, "advance")
    with LocalService(tiny, decode=2, **QUICK) as service:
        computing.shut()
        stream = service.stream(token_ids=PROMPT, **ANSWER)
        assert computing.reached.wait(30)
        service.stop(service.busy("decode"))
        computing.open()
        assert tokens_of(stream) == expected(PROMPT)
        service.wait_for_rest()


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("transport", ["grpc", "nixl"])
def test_a_worker_that_returns_on_its_old_address_is_a_new_one(tiny, expected, role, transport):
    options = {"transport": transport, "recipe": "fast", "deterministic": True}
    with LocalService(tiny, SHALLOW, **options) as service:
        port = int(service.workers(role)[0]["address"].rpartition(":")[2])
        service.generate(token_ids=PROMPT, **ANSWER)
        for _ in range(3):
            service.stop(role)
            service.add(role, port)
            service.wait_for_workers(1, 1)
            reply = service.generate(token_ids=PROMPT, **ANSWER)
            assert list(reply.token_ids) == expected(PROMPT, recipe="fast")
            assert (reply.report.transport, reply.report.retries) == (transport, 0)
            assert (reply.report.cached_tokens == 0) == (role == "prefill")


def test_a_restarted_scheduler_learns_its_state_while_streams_go_on(tiny, expected, slow_steps):
    options = {"prefill": 3, "max_batch": 1, "heartbeat_timeout_s": 3}
    with LocalService(tiny, SHALLOW, **options) as service, ThreadPoolExecutor(1) as pool:
        for start in (0, 600):
            service.generate(token_ids=TOKENS[start:][:400], recipe="fast", max_tokens=1)
        stream = service.stream(token_ids=TOKENS[-50:], max_tokens=1900, ignore_eos=True)
        replies = [next(stream)]
        service.stop("scheduler")
        asking = pool.submit(service.generate, token_ids=TOKENS[1500:], max_tokens=1)
        replies += islice(stream, 50)
        service.start_scheduler()
        service.wait_for_workers(3, 1)
        wait_until(lambda: service.status()["scheduler"]["waiting_requests"] == 1)
        replies += islice(stream, 49)
        assert not asking.done()  # the scheduler knows that the only place is taken
        stream.cancel()
        assert asking.result().report.transport != "none"
        again = service.generate(token_ids=TOKENS[600:1000], recipe="fast", max_tokens=1)
    assert tokens_of(replies) == expected(TOKENS[-50:], 100)
    assert again.report.cached_tokens == 368


def test_a_request_that_breaks_every_step_fails_alone(tiny, expected, monkeypatch):
    real, poison, tries = Decoder.forward, 1, []

    def poisoned(decoder, feeds, watch=None):
        if any(poison in feed.tokens for feed in feeds):
            tries.append(len(feeds))
            raise RuntimeError("bad input")
        time.sleep(0.005)
        return real(decoder, feeds, watch)

    with LocalService(tiny, prefill=0) as service:
        monkeypatch.setattr(Decoder, "forward", poisoned)
        bystander = service.stream(**LONG_ANSWER)
        first = next(bystander)
        code, message = failure_of(service.generate, token_ids=[poison, 5])
        assert tokens_of([first, *bystander]) == expected(PROMPT, 200)
        service.wait_for_rest()
    assert (code, len(tries), tries[0]) == ("UNAVAILABLE", 4, 2)
    assert "workers failed 4 times" in message
    assert "bad input" in message


def test_a_hung_step_takes_the_worker_out_of_service(tiny, monkeypatch):
    computing = gate_before(monkeypatch, Prefiller, "advance")
    with LocalService(tiny, step_timeout_s=1, **QUICK) as service:
        computing.shut()
        stream = service.stream(token_ids=PROMPT, **ANSWER)
        wait_until(lambda: not service.workers("prefill"))
        healthy = service.local("prefill")[0].running.is_healthy()
        computing.open()
        stream.cancel()
    assert not healthy


def test_a_draining_worker_finishes_its_requests_and_gets_no_more(tiny, expected, slow_steps):
    with LocalService(tiny, decode=2, **QUICK) as service:
        stream = service.stream(**LONG_ANSWER)
        first = next(stream)
        leaving = service.busy("decode")
        draining = service.start(leaving.running.drain(None))
        wait_until(lambda: any(worker["draining"] for worker in service.workers()))
        time.sleep(0.1)
        other = service.generate(token_ids=PROMPT, **ANSWER)
        replies = [first, *stream]
        draining.result(30)
    assert other.report.handoff_kib == 400  # the draining worker would have had all but a block
    assert (tokens_of(replies), replies[-1].report.retries) == (expected(PROMPT, 200), 0)


def test_pings_do_not_end_a_long_prefill(tiny, expected, monkeypatch):
    """Neither the client's, nor those between the workers."""
    computing = gate_before(monkeypatch, Prefiller, "advance")
    pings = [("grpc.keepalive_time_ms", 1100), ("grpc.http2.max_pings_without_data", 0)]
    with LocalService(tiny, **QUICK) as service:
        service.stub = InferenceStub(grpc.insecure_channel(service.gateway.grpc, pings))
        computing.shut()
        stream = service.stream(token_ids=PROMPT, **ANSWER)
        time.sleep(6)
        computing.open()
        replies = list(stream)
    assert (tokens_of(replies), replies[-1].report.retries) == (expected(PROMPT), 0)
