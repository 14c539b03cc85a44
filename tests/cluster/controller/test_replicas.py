"""Gateways and the calibration job against a controller's routes, all in this process."""

import asyncio
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from hashlib import sha256

import pytest

from shoal.cluster.controller.api import ControlledService, ControllerApi
from shoal.cluster.controller.client import ControllerClient, supply_profile
from shoal.cluster.controller.messages import Introduction
from shoal.cluster.controller.remote_gateway import run_replica
from shoal.services.engine.tokenizer import tokenizer_files
from shoal.services.gateway.admin.api import Scaling
from shoal.services.gateway.server import Listeners
from shoal.services.infra.errors import InvalidRequestError, LostError, UnauthenticatedError
from shoal.services.infra.http_server import serve_http
from shoal.services.recipes.profile import load_profile, save_profile
from support.faults import HOST
from support.models import ANSWER, SHALLOW
from support.profiles import save_version_1
from support.services import Caller, LocalService, failure_of, wait_until

SECRET = "known to every part"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], **ANSWER}


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("SHOAL_CLUSTER_SECRET", SECRET)


def introduced(service, checkpoint):
    async def locate():
        return service.scheduler

    files = tokenizer_files(checkpoint.folder)
    introduction = Introduction(gateway_config=service.plan.gateway_config, tokenizer_files=files)
    scaling = Scaling(service.settings.counts)
    return ControlledService(
        introduction.model_dump_json().encode(), locate, scaling, service.authenticator
    )


@contextmanager
def replica(service, url):
    """Yields a list that gets each gateway as it comes up."""
    gateways, ending = [], Future()

    async def serve(gateway):
        gateways.append(Caller(gateway.grpc, gateway.http))
        await asyncio.shield(asyncio.wrap_future(ending))

    running = service.start(run_replica(url, Listeners(HOST), serve))
    try:
        yield gateways
    finally:
        ending.set_result(None)
        running.result(60)


def test_gateways_share_a_service_and_take_up_its_successor_with_its_keys(tiny):
    tenants = {"acme": {"key_sha256": sha256(b"key").hexdigest()}}
    api, stack = ControllerApi(SECRET.encode(), None, lambda: True), AsyncExitStack()
    with (
        LocalService(tiny, prefill=0) as old,
        LocalService(tiny, prefill=0, tenants=tenants, max_context=1000) as new,
    ):
        url = old.run(stack.enter_async_context(serve_http(api.application(), HOST, 0)))
        answer = old.generate(**CHAT)
        with replica(old, url) as first, replica(old, url) as second:
            api.service = introduced(old, tiny)
            wait_until(lambda: first and second)
            assert first[0].generate(**CHAT).text == second[0].generate(**CHAT).text == answer.text

            api.service = introduced(new, tiny)
            wait_until(lambda: len(first) == len(second) == 2)
            assert failure_of(first[1].generate, **CHAT)[0] == "UNAUTHENTICATED"
            assert first[1].generate(key="key", **CHAT).token_ids == answer.token_ids

            # A change of keys alone reaches every gateway, and restarts none.
            rotated = {sha256(b"next").hexdigest(): "acme"}
            new.authenticator.access = replace(new.authenticator.access, tenant_of_key=rotated)
            for gateways in first, second:
                wait_until(lambda own=gateways[1]: own.http("/v1/models", key="next")[0] == 200)
                assert failure_of(gateways[1].generate, key="key", **CHAT)[0] == "UNAUTHENTICATED"
                assert len(gateways) == 2
        old.run(stack.aclose())


def test_only_the_right_profile_from_the_right_sender_is_kept(tiny, tmp_path, monkeypatch):
    kept, good, foreign = (tmp_path / name / "wanted" for name in ("kept", "good", "foreign"))
    save_profile(SHALLOW, good, tiny)
    save_profile(SHALLOW, foreign, replace(tiny, fingerprint="other"))
    api = ControllerApi(SECRET.encode(), kept, lambda: True)

    async def converse():
        async with serve_http(api.application(), HOST, 0) as url:
            link = ControllerClient(url)
            with pytest.raises(LostError, match="another profile"):
                await link.wants_profile("another")
            with pytest.raises(LostError, match="is starting"):
                await link.send_profile(good)
            api.checkpoint = tiny
            with pytest.raises(InvalidRequestError, match="other weights"):
                await link.send_profile(foreign)
            with monkeypatch.context() as patch:
                patch.setattr("shoal.cluster.controller.client.__version__", "99")
                with pytest.raises(LostError, match="another release"):
                    await ControllerClient(url).send_profile(good)
                patch.setenv("SHOAL_CLUSTER_SECRET", "not the same secret")
                with pytest.raises(UnauthenticatedError):
                    await ControllerClient(url).send_profile(good)
            assert await link.wants_profile("wanted")
            await link.send_profile(good)
            assert not await link.wants_profile("wanted")

    asyncio.run(converse())
    assert load_profile(kept, tiny).digest() == SHALLOW.digest()


def test_the_job_is_given_a_profile_of_version_1_to_recheck(tiny, tmp_path):
    kept, jobs = (tmp_path / name / "wanted" for name in ("kept", "job"))
    old = replace(SHALLOW, recipes=SHALLOW.recipes | {"balanced": SHALLOW.recipes["fast"]})
    save_version_1(old, kept, tiny)
    (kept / "notes.txt").write_text("not part of the profile")
    api = ControllerApi(SECRET.encode(), kept, lambda: True)
    api.checkpoint, given = tiny, []

    def recheck():
        given.append(load_profile(jobs, tiny))
        save_profile(replace(given[0], needs_recheck=False), jobs, tiny)

    async def converse():
        async with serve_http(api.application(), HOST, 0) as url:
            with pytest.raises(LostError, match="no such file"):
                await ControllerClient(url)._call("GET", "profiles/wanted/files/notes.txt")
            for _ in range(2):
                await asyncio.to_thread(supply_profile, url, jobs, recheck)

    asyncio.run(converse())
    assert [(one.digest(), one.needs_recheck) for one in given] == [(old.digest(), True)]
    assert not load_profile(kept, tiny).needs_recheck
    assert load_profile(kept / "version-1", tiny).needs_recheck
