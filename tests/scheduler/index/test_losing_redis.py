"""Whatever becomes of Redis, no request fails, and the index comes back by itself."""

import signal
import time

import pytest

from support.models import ANSWER, SHALLOW, TOKENS
from support.redis_server import RedisServer
from support.services import LocalService, wait_until

PROMPTS = [TOKENS[start : start + 400] for start in (0, 500, 1000)]
FREEZE_AND_THAW = signal.SIGSTOP, signal.SIGCONT


@pytest.mark.parametrize("fault", ["stopped", "flushed", "frozen", "full"])
def test_losing_redis_costs_no_request(tiny, expected, tmp_path, fault):
    def ask(prompt):
        reply = service.generate(token_ids=prompt, recipe="fast", **ANSWER)
        assert list(reply.token_ids) == expected(prompt, recipe="fast")
        return reply.report.cached_tokens

    def problem():
        return service.status()["scheduler"]["index_problem"]

    def indexed_blocks():
        return len(redis.command("KEYS", "shoal:1:block:*"))

    with (
        RedisServer(tmp_path) as redis,
        LocalService(tiny, SHALLOW, prefill=3, redis=redis.url, deterministic=True) as service,
    ):
        assert [ask(prompt) for prompt in PROMPTS[:2]] == [0, 0]
        wait_until(lambda: indexed_blocks() == 2 * 25)
        harm, mend = {
            "stopped": (redis.stop, redis.start),
            "flushed": (lambda: redis.command("FLUSHALL"), lambda: None),
            "frozen": [lambda s=s: redis.process.send_signal(s) for s in FREEZE_AND_THAW],
            "full": [lambda n=n: redis.command("CONFIG", "SET", "maxmemory", n) for n in (1, 0)],
        }[fault]
        harm()
        ask(PROMPTS[2])
        assert fault != "frozen" or problem()
        wait_until(lambda: fault == "flushed" or problem())
        assert service.http("/health")[0] == 200
        mend()
        wait_until(lambda: not problem() and indexed_blocks() == 3 * 25)
        time.sleep(1.2)  # until only the index knows where the prompts went
        assert [ask(prompt) for prompt in PROMPTS[::-1]] == 3 * [368]
        for _ in range(3):
            service.stop("prefill")
        service.stop("decode")
        wait_until(lambda: indexed_blocks() == 0)
