"""One contract for every index."""

import asyncio
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from shoal.services.infra.errors import ShoalError
from shoal.services.scheduler.index.choice import check_redis, index_opener
from support.redis_server import RedisServer

A, B, C = (bytes([number]) * 32 for number in (0, 32, 255))
PASSWORD = "p@ss/word"


@pytest.fixture
def guarded(tmp_path):
    """A Redis with a password and TLS, and the certificate to trust."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    files = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"
    with RedisServer(tmp_path, *files, "--requirepass", PASSWORD, tls=True) as server:
        yield f"127.0.0.1:{server.port}/2", f"?ssl_ca_certs={certificate}"


@pytest.fixture(params=["in process", "redis", "redis with a password and tls"])
def run(request, tmp_path, monkeypatch):
    with ExitStack() as stack:
        url = None
        if request.param == "redis":
            url = stack.enter_context(RedisServer(tmp_path)).url
        elif request.param != "in process":
            url = "rediss://{}{}".format(*request.getfixturevalue("guarded"))
            monkeypatch.setenv("SHOAL_REDIS_PASSWORD", PASSWORD)

        async def with_index(scenario):
            index = index_opener(url)()
            await scenario(index)
            await index.close()

        yield lambda scenario: asyncio.run(with_index(scenario))


async def found(index, *digests):
    return [set(holders) for holders in await index.find(digests)]


def test_it_finds_who_holds_a_block_in_which_form(run):
    async def scenario(index):
        await index.update("p1", [("full/all", A), ("int8/10", A), ("int8/10", B)], [])
        await index.update("p2", [("int8/10/deep", A)], [("int8/10", C)])
        await index.update("p1", [("int8/10", A)], [("full/all", A)])
        assert await found(index, A, B, C) == [
            {("p1", "int8/10"), ("p2", "int8/10/deep")},
            {("p1", "int8/10")},
            set(),
        ]

    run(scenario)


def test_a_worker_is_forgotten_whole_and_alone(run):
    digests = [number.to_bytes(32) for number in range(2500)]

    async def scenario(index):
        await index.update("p1", [("f", digest) for digest in digests], [])
        await index.update("p2", [("f", digests[0])], [])
        for worker in ("p1", "p1", "unknown"):
            await index.forget(worker)
        assert await found(index, *digests) == [{("p2", "f")}] + 2499 * [set()]
        await index.is_intact()
        assert await index.is_intact()

    run(scenario)


def test_wrong_redis_settings_are_named_and_no_password_is_shown(guarded):
    address, trust = guarded
    asyncio.run(check_redis(f"rediss://:p%40ss%2Fword@{address}{trust}"))
    for url, cause in [
        (f"rediss://:hunter2@{address}{trust}", "needs another user or password"),
        (f"rediss://{address}{trust}", "needs another user or password"),
        (f"rediss://:hunter2@{address}", "certificate verify failed"),
        (f"rediss://:hunter2@{address}?colour=red", "unknown option"),
        (f"http://:hunter2@{address}", "not a URL of the form redis://"),
        ("redis://:hunter2@127.0.0.1:port", "not a URL of the form redis://"),
    ]:
        with pytest.raises(ShoalError, match=cause) as caught:
            asyncio.run(check_redis(url))
        assert "hunter2" not in str(caught.value)
