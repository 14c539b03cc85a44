"""A whole service in this process, without Ray, and ways to call any service."""

import asyncio
import json
import threading
import time
import urllib.error
import urllib.request
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache

import grpc
import openai
import pytest
import torch

from shoal import admin
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.config.authentication import Authenticator, key_digest
from shoal.services.config.hardware import Node
from shoal.services.config.plan import plan_service
from shoal.services.config.settings import Settings
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admin.api import Scaling
from shoal.services.gateway.server import Listeners, serve_gateway
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.index.choice import index_opener
from shoal.services.scheduler.server.servicer import serve_scheduler
from shoal.services.workers.common.membership import joined
from shoal.services.workers.decode.server import serve_decode
from shoal.services.workers.prefill.server import serve_prefill
from support.faults import HOST
from support.ranks import launch


def wait_until(condition, timeout_s=30, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause_s)


def failure_of(call, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(**fields)
    return caught.value.code().name, caught.value.details()


def tokens_of(replies):
    return [token for reply in replies for token in reply.token_ids]


def openai_client(service):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused", max_retries=0)


def _bearer(key):
    return [("authorization", f"Bearer {key}")] if key else []


class Caller:
    def __init__(self, grpc_address, url, admin_key=None, tls=None):
        self.channel = grpc.insecure_channel(grpc_address)
        if tls:
            self.channel = grpc.secure_channel(grpc_address, tls.for_grpc())
        self.address, self.admin_key, self.tls = grpc_address, admin_key, tls
        self.stub = InferenceStub(self.channel)
        self.url = url
        self.grpc_port, self.http_port = (text.rpartition(":")[2] for text in (grpc_address, url))

    def generate(self, timeout_s=300, key=None, **fields):
        request = GenerateRequest(**{"temperature": 0} | fields)
        return self.stub.Generate(request, timeout_s, _bearer(key))

    def stream(self, timeout_s=300, key=None, **fields):
        request = GenerateRequest(**{"temperature": 0} | fields)
        return self.stub.GenerateStream(request, timeout_s, _bearer(key))

    def http(self, path, body=None, key=None):
        """The status, the JSON body and the headers."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, dict(_bearer(key)))
        try:
            response = admin.direct_opener(self.tls).open(request, timeout=300)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response), response.headers

    def status(self):
        return self.http("/status", key=self.admin_key)[1]

    def workers(self, role=None):
        return [w for w in self.status()["workers"] if role in (None, w["role"])]

    def wait_for_rest(self):
        wait_until(lambda: not any(w["pinned_blocks"] for w in self.workers()))

    def wait_for_workers(self, prefill, decode, timeout_s=60):
        """Until just so many answer, and they have all paired."""

        def ready():
            status = self.status()
            roles = sorted(w["role"] for w in status.get("workers", ()) if w["responding"])
            links = [link for link in status.get("links", ()) if link["transport"] != "none"]
            wanted = ["decode"] * decode + ["prefill"] * prefill
            return "workers" in status and (roles, len(links)) == (wanted, prefill * decode)

        wait_until(ready, timeout_s)


@dataclass(eq=False)
class Part:
    name: str
    stack: AsyncExitStack
    server: object = None


@dataclass(eq=False)
class LocalWorker:
    worker: object
    running: object
    proxy: object


class LocalService(Caller):
    """With `proxied`, every worker is reached through a Proxy that a test can interfere with."""

    def __init__(self, checkpoint, profile=None, proxied=None, tls=None, **options):
        defaults = {
            "dtype": "float32",
            "recipe": "exact",
            "short_prompt_tokens": 0,
            "handoff": "always",  # or the machine's speed would decide what is tested
            "threads": 1 if checkpoint.spec.hidden < 100 else torch.get_num_threads(),
        }
        admin_key = options.pop("admin_key", "admin" if options.get("tenants") else None)
        defaults["admin_key_sha256"] = admin_key and key_digest(admin_key)
        self._torch_threads = torch.get_num_threads()
        self.settings = settings = Settings(model=checkpoint.name, **defaults | options)
        profile = profile or Profile({"exact": EXACT})
        self.plan = plan_service(settings, checkpoint, profile, [Node(2, 0)])
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._parts = []
        self._proxied = proxied
        self.start_scheduler()
        for role in ["prefill"] * settings.prefill + ["decode"] * settings.decode:
            self.add(role)
        self.resizings = []
        self.authenticator, self._tokenizer = (
            Authenticator(self.plan.access),
            _tokenizer(checkpoint.folder),
        )
        self.gateway = self.add_gateway()
        super().__init__(self.gateway.grpc, self.gateway.http, admin_key, tls)
        self.wait_for_workers(settings.prefill, settings.decode)

    def add_gateway(self):
        scaling = Scaling(self.settings.counts, self._resize)
        listeners = replace(Listeners.of(self.settings), host=HOST, grpc_port=0, http_port=0)
        parts = (
            self.plan.gateway_config,
            self._tokenizer,
            self._locate,
            scaling,
            self.authenticator,
            listeners,
        )
        return self._enter("gateway", serve_gateway(*parts))

    def start_scheduler(self):
        plan, index = self.plan, index_opener(self.settings.redis)
        serving = serve_scheduler(HOST, plan.policy, plan.worker.network, index)
        self.scheduler = self._enter("scheduler", serving).address

    def add(self, role, port=0, **changes):
        return self._enter(role, self._worker(role, port, replace(self.plan.worker, **changes)))

    def local(self, role):
        return [part.server for part in self._parts if part.name == role]

    def wait_for_index(self):
        """Until the scheduler has heard what the decode workers have cached."""

        async def told(membership):
            while membership.catalog.has_news:
                await asyncio.sleep(0.01)
            membership.changed.set()  # which the heartbeat after the news clears
            while membership.changed.is_set():
                await asyncio.sleep(0.01)

        self.wait_for_rest()
        for one in self.local("decode"):
            self.run(told(one.worker.membership))

    def busy(self, role):
        """The one worker of this role that has a request."""
        [worker] = [w for w in self.local(role) if w.worker.membership.shares]
        return worker

    def stop(self, which):
        """Abruptly: the first part of this name, or this worker."""
        part = next(part for part in self._parts if which in (part.name, part.server))
        self._parts.remove(part)
        self.run(part.stack.aclose())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()
        while self._parts:
            self.run(self._parts.pop().stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        torch.set_num_threads(self._torch_threads)

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine):
        return self.start(coroutine).result(120)

    async def _resize(self, counts):
        self.resizings.append(counts)

    async def _locate(self):
        return self.scheduler

    @asynccontextmanager
    async def _worker(self, role, port, setup):
        async with AsyncExitStack() as stack:
            serve = serve_prefill if role == "prefill" else serve_decode
            worker, proxy = await stack.enter_async_context(serve(setup, HOST, port, launch)), None
            if self._proxied:
                proxy = await stack.enter_async_context(self._proxied(worker.address))
                worker = replace(worker, address=proxy.address)
            running = await stack.enter_async_context(joined(worker, setup, self._locate))
            yield LocalWorker(worker, running, proxy)

    def _enter(self, name, context):
        part = Part(name, AsyncExitStack())
        part.server = self.run(part.stack.enter_async_context(context))
        self._parts.append(part)
        return part.server


_tokenizer = cache(Tokenizer)
