"""Real processes are killed, frozen and terminated under a stream, on a real Ray."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import psutil
import pytest

from shoal import admin
from shoal.cluster.environment import QUIET_RAY, private_home
from shoal.services.recipes.profile import save_profile
from support.models import ANSWER, SHALLOW, TOKENS
from support.processes import alive, facts, kill_all, serving, shoal
from support.services import failure_of, tokens_of, wait_until

PROMPT = TOKENS[:400]
STREAM = {"token_ids": PROMPT, "max_tokens": 1200, "ignore_eos": True, "temperature": 1, "seed": 3}
FLAGS = (
    "--dtype=float32", "--handoff=always", "--recipe=fast", "--deterministic", "--threads=1",
    "--drain-timeout-s=600",  # or a slow machine would cut short a stream that is draining
)  # fmt: skip


@pytest.fixture(scope="module")
def shallow(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    save_profile(SHALLOW, folder, tiny)
    return f"--profile={folder}"


def busy_decode(service):
    [pid] = [w["pid"] for w in service.workers("decode") if w["running_requests"]]
    return pid


def test_a_service_outlives_any_of_its_processes(tiny, shallow, expected, tmp_path, monkeypatch):
    """One service bears each fault in turn, since starting one takes long."""
    monkeypatch.setenv("UCX_TLS", "tcp")  # where a read from a frozen worker hangs
    model, log = shutil.copytree(tiny.folder, tmp_path / "model"), tmp_path / "log"
    flags = *FLAGS, shallow, "--decode=2", "--heartbeat-timeout-s=4"
    with log.open("w") as stderr, serving(model, *flags, stderr=stderr) as service:
        undisturbed = service.generate(**STREAM).token_ids
        assert service.generate(token_ids=PROMPT, **ANSWER).token_ids == expected(PROMPT, 8, "fast")

        def retries_when(fault):
            stream = service.stream(**STREAM)
            replies = list(islice(stream, 10))
            victims = fault()
            replies += stream
            assert tokens_of(replies) == undisturbed
            wait_until(lambda: not alive(victims))
            service.wait_for_workers(1, 2, timeout_s=120)
            service.wait_for_rest()
            return replies[-1].report.retries

        def send(number, *pids):
            victims = [psutil.Process(pid) for pid in pids]
            for victim in victims:
                victim.send_signal(number)
            return victims

        def prefill():
            return service.workers("prefill")[0]["pid"]

        def scheduler():
            return service.status()["scheduler"]["pid"]

        def terminate_decode_and_kill_scheduler():
            decode = busy_decode(service)
            return send(signal.SIGKILL, scheduler()) + send(signal.SIGTERM, decode)

        assert retries_when(terminate_decode_and_kill_scheduler) == 0
        assert retries_when(lambda: send(signal.SIGSTOP, busy_decode(service), scheduler())) >= 1

        def freeze_prefill_and_kill_decode_which_then_fails_to_restart():
            decode = busy_decode(service)
            aside = (model / "model.safetensors").rename(tmp_path / "aside")
            victims = send(signal.SIGSTOP, prefill()) + send(signal.SIGKILL, decode)
            wait_until(lambda: "could not restart" in log.read_text(), timeout_s=120)
            aside.rename(model / "model.safetensors")
            return victims

        assert retries_when(freeze_prefill_and_kill_decode_which_then_fails_to_restart) >= 1

        frozen = send(signal.SIGSTOP, *(worker["pid"] for worker in service.workers("decode")))
        health = service.http("/health")[0]
        facts(frozen, psutil.Process.resume)  # unless they have been killed for their silence
        assert health == 503
    assert "restarting a prefill worker: it has not answered for 4 s" in log.read_text()


def test_a_worker_that_loses_a_rank_starts_again_whole(tiny, shallow, expected):
    flags = *FLAGS, shallow, "--prefill-tp=2", "--decode-tp=2"
    stream = STREAM | {"max_tokens": 200}
    with serving(tiny.name, *flags) as service:
        assert service.generate(token_ids=PROMPT, **ANSWER).token_ids == expected(PROMPT, 8, "fast")
        undisturbed = service.generate(**stream).token_ids
        replies = service.stream(**stream)
        first = next(replies)
        pids = [[worker["pid"], *worker["follower_pids"]] for worker in service.workers()]
        prefill, decode = ([*map(psutil.Process, own)] for own in pids)
        decode[1].kill()
        prefill[0].kill()
        rest = list(replies)
        assert tokens_of([first, *rest]) == undisturbed
        assert rest[-1].report.retries >= 1
        wait_until(lambda: not alive(prefill + decode))

        [own] = service.workers("prefill")
        dismissed = [*map(psutil.Process, [own["pid"], *own["follower_pids"]])]
        admin.scale(service.url, {"prefill": 0})
        wait_until(lambda: not alive(dismissed))


def kill_with_children(process):
    kill_all([*process.children(recursive=True), process])


@pytest.fixture
def users_ray(tmp_path):
    """With token authentication."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    environment = os.environ | QUIET_RAY | private_home(tmp_path) | token
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support" / "three_nodes.py"]
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as ray:
        try:
            ray.address, *raylets = ray.stdout.readline().split()
            ray.nodes, ray.token = [psutil.Process(int(pid)) for pid in raylets], token
            yield ray
        finally:
            kill_with_children(ray)


@pytest.mark.long
def test_a_stream_outlives_a_whole_node_of_the_users_ray(tiny, shallow, users_ray):
    flags = *FLAGS, shallow, "--decode=2", f"--ray={users_ray.address}"
    with serving(tiny.name, *flags, variables=users_ray.token) as service:
        undisturbed = service.generate(**STREAM).token_ids
        stream = service.stream(**STREAM)
        replies = list(islice(stream, 10))
        pid = busy_decode(service)
        [node] = [n for n in users_ray.nodes if pid in {p.pid for p in n.children(recursive=True)}]
        kill_with_children(node)
        assert tokens_of([*replies, *stream]) == undisturbed
        service.wait_for_workers(1, 2, timeout_s=120)

        workers = [psutil.Process(worker["pid"]) for worker in service.workers()]
        port = f"--grpc-port={service.grpc_port}"
        answer = shoal("generate", "--raw", "--report", "--max-tokens=3", port, input="Hello")
        status = shoal("status", f"--http-port={service.http_port}")

        stream = service.stream(**STREAM)
        first = next(stream)
        service.child.terminate()
        wait_until(lambda: service.http("/health")[0] == 503)
        assert failure_of(service.generate, prompt="a") == (
            "UNAVAILABLE",
            "the service is stopping",
        )
        assert tokens_of([first, *stream]) == undisturbed
        assert service.child.wait(60) == 0
    assert re.search(r"completion_tokens +3\n", answer.stderr)
    assert re.search(rf"prefill +127.0.0.1:\d+ +{workers[0].pid} ", status.stdout)
    wait_until(lambda: not alive(workers))
    assert len(alive(users_ray.nodes)) == 2
