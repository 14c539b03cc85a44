"""`shoal serve` on a real Ray, with every worker a process of its own."""

import ipaddress
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shoal.cli.main import main
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.needles import make_needle
from support.forking import Forked
from support.models import Oracle, save_tiny_model
from support.processes import alive, facts, listening_ips, serving
from support.services import wait_until

EXACTLY = ["--recipes=exact", "--dtype=float32", "--short-prompt-tokens=0", "--handoff=always"]
ANSWER = {"max_tokens": 16, "ignore_eos": True}
TOKENS = list(range(1000, 1900))


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def prompts_for(tokenizer):
    return [
        tokenizer.encode("def fibonacci(n):\n    if n < 2:\n        return n\n"),
        tokenizer.encode_request("Explain in two sentences why the sky is blue."),
        make_needle(tokenizer, 560, seed=3).prompt(tokenizer),
    ]


@pytest.mark.parametrize(
    ("model_fixture", "transport", "chunk_tokens", "ending"),
    [("checkpoint", "nixl", 40, signal.SIGTERM), ("tiny", "grpc", 256, signal.SIGINT)],
)
def test_greedy_tokens_equal_those_of_transformers_and_a_signal_ends_everything(
    model_fixture, transport, chunk_tokens, ending, request
):
    model = request.getfixturevalue(model_fixture)
    oracle, prompts = Oracle(model.folder), prompts_for(Tokenizer(model.folder))
    expected = [oracle.greedy(prompt, 16) for prompt in prompts]
    options = f"--transport={transport}", f"--chunk-tokens={chunk_tokens}", "--drain-timeout-s=1"
    with serving(model.name, *EXACTLY, *options) as service, ThreadPoolExecutor(3) as pool:

        def ask(prompt, salt="together"):
            return service.generate(token_ids=prompt, cache_salt=salt, **ANSWER)

        cold = [*(ask(prompt, "alone") for prompt in prompts), *pool.map(ask, prompts)]
        warm = list(pool.map(ask, prompts))
        assert [list(reply.token_ids) for reply in cold + warm] == 3 * expected
        assert {reply.report.transport for reply in cold} == {transport}
        assert warm[-1].report.cached_tokens > 500
        service.wait_for_rest()

        unfinished = service.stream(token_ids=prompts[0], max_tokens=2000, ignore_eos=True)
        next(unfinished)
        processes = service.child.children(recursive=True)
        assert {worker["pid"] for worker in service.workers()} < {p.pid for p in processes}
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if ending == signal.SIGINT else os.kill)(service.child.pid, ending)
        assert service.child.wait(60) == 0
        assert not alive(processes)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_nothing(tiny, ending, tmp_path):
    words = ["serve", tiny.name, *EXACTLY, "--grpc-port=0", "--http-port=0"]
    with (tmp_path / "log").open("w+") as log:
        child = Forked(main, words, files=(None, None, log))

        def has_an_agent():  # which, left to itself, outlives Ray's other processes
            titles = facts(child.children(recursive=True), psutil.Process.cmdline).values()
            return any("agent" in word.lower() for title in titles for word in title[:3])

        wait_until(has_an_agent, 120, pause_s=0.1)
        processes = child.children(recursive=True)
        child.send_signal(ending)
        child.wait(120)
    wait_until(lambda: not alive(processes), 20 if ending == signal.SIGKILL else 0)
    assert (tmp_path / "log").read_text().splitlines()[-1].startswith("Starting")


def test_the_first_start_calibrates_and_touches_nothing_but_loopback(checkpoint, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    model = save_tiny_model(tmp_path / "model", checkpoint, seed=5)
    log, cache = tmp_path / "calls", tmp_path / "cache"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg", "-o", log]
    variables = {"SHOAL_CACHE": str(cache)}
    with serving(model, "--handoff=always", wrapper=strace, variables=variables) as service:
        assert service.generate(token_ids=TOKENS, **ANSWER).report.recipe == "balanced"
        listening = listening_ips(service.child.children(recursive=True))
    contacted = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', log.read_text())
    assert len(listening) > 5
    assert len(contacted) > 5
    assert [ip for ip in {*listening, *contacted} if not is_loopback(ip)] == []
    assert len(list(cache.glob("profiles/*/profile.json"))) == 1
