"""Real workers come and go under load, on a real Ray."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Event

import psutil
import pytest

from shoal import admin
from support.models import ANSWER, TOKENS
from support.processes import alive, serving, shoal
from support.services import tokens_of, wait_until

FLAGS = "--dtype=float32", "--handoff=always", "--recipes=exact", "--threads=1"
WINDOW_S = 8
STREAM = {"max_tokens": 1200, "ignore_eos": True, "temperature": 1, "seed": 3}


def test_scaling_by_hand_drops_no_request_and_retries_none(tiny, expected):
    with serving(tiny.name, *FLAGS, "--decode=2", "--max-workers=3") as service:
        port, done = f"--http-port={service.http_port}", Event()
        decodes = [psutil.Process(worker["pid"]) for worker in service.workers("decode")]
        streams = [service.stream(token_ids=TOKENS[n : n + 50], **STREAM) for n in (0, 50)]
        starts = [list(islice(stream, 2)) for stream in streams]

        def keep_asking():
            replies = []
            while not done.wait(0.2):
                replies.append(
                    service.generate(token_ids=TOKENS[: 300 + len(replies) % 9], **ANSWER)
                )
            return replies

        with ThreadPoolExecutor(1) as thread:
            asking = thread.submit(keep_asking)
            try:
                admin.scale(service.url, {"prefill": 2, "decode": 1})
                moved = shoal("scale", "--prefill=2", port)
                too_many = shoal("scale", "--decode=2", port)
            finally:
                done.set()
        answers = [[*start, *stream] for start, stream in zip(starts, streams, strict=True)]
        assert moved.stdout == "Ready: 2 prefill and 1 decode workers\n"
        assert "and 3 in all" in too_many.stderr
        assert [(len(tokens_of(a)), a[-1].report.retries) for a in answers] == [(1200, 0)] * 2
        for index, reply in enumerate(asking.result()):
            assert reply.token_ids == expected(TOKENS[: 300 + index % 9])
            assert reply.report.retries == 0
        wait_until(lambda: len(alive(decodes)) == 1)

        # Nothing outlives a service that is killed outright. It is tried here to save a start.
        processes = service.child.children(recursive=True)
        service.child.kill()
        wait_until(lambda: not alive(processes), 20)


@pytest.mark.long
def test_the_autoscaler_grows_under_load_and_shrinks_after_it(tiny, tmp_path):
    """One place in each batch makes one worker too few for four clients, on any machine."""
    scaling = "--autoscale", "--max-workers=2", f"--scale-window-s={WINDOW_S}"
    narrow = "--prefill=0", "--max-batch=1"
    targets = "--ttft-target-s=60", "--tbt-target-s=60"
    log, done = tmp_path / "log", Event()
    with (
        log.open("w") as stderr,
        serving(tiny.name, *FLAGS, *scaling, *narrow, *targets, stderr=stderr) as service,
    ):

        def keep_asking():
            while not done.is_set():
                service.generate(token_ids=TOKENS[:20], max_tokens=100, ignore_eos=True)

        with ThreadPoolExecutor(4) as threads:
            asking = [threads.submit(keep_asking) for _ in range(4)]
            try:
                service.wait_for_workers(0, 2, timeout_s=120)
            finally:
                done.set()
        for one in asking:
            one.result()
        # Until the load has left the window, one worker may only mean that another is on its way.
        time.sleep(WINDOW_S)
        service.wait_for_workers(0, 1, timeout_s=120)
        wait_until(lambda: "2 to 1" in service.status()["scaling"]["reason"], timeout_s=120)
        status = shoal("status", f"--http-port={service.http_port}")
    assert re.search(
        r"scaling: decode 1 to 2: the last \d+ s brought \d+ requests", log.read_text()
    )
    assert "Autoscaling: decode 2 to 1" in status.stdout
