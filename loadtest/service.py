"""Runs `shoal serve` as a child process, the way that a user would, and calls it."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import psutil
import yaml
from tqdm import tqdm

from shoal import admin
from shoal.proto.inference_pb2 import GenerateReply, GenerateRequest, Report
from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.config.loading import without_settings
from shoal.services.config.settings import FORMAT_VERSION, OF_LISTENERS, OF_TENANCY, Settings
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError

_STOP_TIMEOUT_S = 60


@dataclass(frozen=True)
class ServiceAnswer:
    """Holds a whole answer, with its timings and the service's report."""

    text: str
    token_ids: list[int]
    ttft_s: float  # both times are as the client saw them
    total_s: float
    report: Report


@dataclass(frozen=True)
class ChildService:
    """Represents a running `shoal serve`, with its gRPC and HTTP addresses."""

    process: psutil.Process
    grpc: str
    http: str
    start_s: float

    def stream(self, request: GenerateRequest) -> Iterator[GenerateReply]:
        with grpc.insecure_channel(self.grpc, rpc.CHANNEL_OPTIONS) as channel:
            call = InferenceStub(channel).GenerateStream(request)
            with rpc.stream_to(f"the service at {self.grpc}", call):
                yield from call

    def ask(self, request: GenerateRequest) -> ServiceAnswer:
        """Returns the whole answer to a request, which must name its recipe and be served by it."""
        sent_s = time.perf_counter()
        replies = self.stream(request)
        first = next(replies)
        ttft_s = time.perf_counter() - sent_s
        received = [first, *replies]
        total_s, report = time.perf_counter() - sent_s, received[-1].report
        if (ran := report.recipe) != request.recipe:
            raise ShoalError(
                f"{request.recipe} cannot be measured, since the decode worker ran {ran} in its "
                "place: the prompt is short, the link is slow (see --handoff), or a handoff failed"
            )
        text = "".join(reply.text for reply in received)
        token_ids = [token for reply in received for token in reply.token_ids]
        return ServiceAnswer(text, token_ids, ttft_s, total_s, report)

    def workers(self, role: str | None = None) -> list[dict[str, Any]]:
        """Returns the status of each worker, or of each in one role."""
        return [w for w in admin.status(self.http)["workers"] if role in (None, w["role"])]

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def cold_request(prompt: Sequence[int], recipe: str, max_tokens: int = 1) -> GenerateRequest:
    """Returns a greedy request with a salt of its own, so that no cache can help it."""
    request = GenerateRequest(token_ids=prompt, recipe=recipe, max_tokens=max_tokens, temperature=0)
    request.cache_salt = uuid.uuid4().hex
    return request


def threads_alone(worker: Mapping[str, Any]) -> int:
    """Returns the threads that a worker, given by its status, uses while the others are idle."""
    return int(worker["threads"] + worker["borrowed_threads"])


@contextmanager
def running_service(settings: Settings, label: str = "") -> Iterator[ChildService]:
    """Starts a service on free loopback ports, with no keys.

    Its progress and errors go to our standard error.

    A `label` starts each of those lines, so that none is taken for news of the user's own service.
    """
    left_out = {*OF_TENANCY, *OF_LISTENERS, "admin_key_sha256"}
    values = settings.model_dump(mode="json", exclude=left_out) | {"grpc_port": 0, "http_port": 0}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "shoal.yaml")
        config.write_text(yaml.safe_dump({"version": FORMAT_VERSION, **values}))
        command = [sys.executable, "-P", "-m", "shoal", "serve", "--config", str(config)]
        started_s = time.monotonic()
        variables = without_settings(os.environ) | {"SHOAL_ADMIN_KEY": ""}
        errors = subprocess.PIPE if label else None
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=variables
        ) as child:
            relay = threading.Thread(target=_relay, args=(child.stderr or (), label), daemon=True)
            relay.start()
            try:
                addresses = _await_ready(child)
                yield ChildService(
                    psutil.Process(child.pid), *addresses, time.monotonic() - started_s
                )
            finally:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_STOP_TIMEOUT_S)
                child.kill()
                relay.join(_STOP_TIMEOUT_S)


def _relay(lines: Iterable[str], label: str) -> None:
    for line in lines:
        tqdm.write(f"{label}: {line.rstrip()}", file=sys.stderr)


def _await_ready(child: "subprocess.Popen[str]") -> tuple[str, str]:
    """Returns the gRPC and HTTP addresses from the service's `Ready` line."""
    for line in child.stdout or ():
        if ready := re.fullmatch(r"Ready: gRPC (\S+), HTTP (\S+)\n", line):
            return ready[1], ready[2]
    raise SystemExit(child.wait() or 1)  # it has said why
