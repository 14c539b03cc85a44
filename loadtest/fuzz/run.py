"""Sends grown requests one at a time, while a bystander's stream is checked."""

import json
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc

from shoal import admin
from shoal.loadtest.fuzz.growth import FuzzCase
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.infra import rpc
from shoal.services.infra.errors import shortened

_TIMEOUT_S = 120
_REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "400", "404", "413"}
_MOST_MESSAGE_CHARS = 1000
_BYSTANDER = GenerateRequest(prompt="1, 2, 3,", max_tokens=200, ignore_eos=True, temperature=0)


@dataclass(frozen=True)
class FuzzOutcome:
    """How the service answered one case, and how the bystander fared meanwhile."""

    case: FuzzCase
    status: str  # "OK", or else gRPC's code or HTTP's status
    message: str
    took_s: float
    pause_s: float  # the bystander's longest meanwhile
    harm: str  # to the bystander, apart from its pauses

    @property
    def is_refusal(self) -> bool:
        return self.status in _REFUSALS

    @property
    def fault(self) -> str:
        """What went wrong, if anything did, leaving out what depends on the machine's speed."""
        is_clear = self.is_refusal and 0 < len(self.message) <= _MOST_MESSAGE_CHARS
        if self.status == "OK" or is_clear:
            return self.harm
        return f"it ended in {self.status}: {shortened(self.message, 200)}"


class _Bystander:
    """A client that streams the same answer again and again."""

    def __init__(self, stub: InferenceStub) -> None:
        self._stub = stub
        self._last_token_s = time.monotonic()
        self._pause_s = 0.0
        self._harm = ""
        self._progress = threading.Condition()
        self._is_ending = False

    @contextmanager
    def streaming(self) -> Iterator[None]:
        thread = threading.Thread(target=self._stream)
        thread.start()
        try:
            yield
        finally:
            self._is_ending = True
            thread.join()

    def settle(self) -> tuple[float, str]:
        """Waits for its next token, and returns its longest pause and harm since the last call."""
        with self._progress:
            if not self._progress.wait(_TIMEOUT_S):
                self._harm = "the bystander's stream stopped"
            found, self._pause_s, self._harm = (self._pause_s, self._harm), 0, ""
            return found

    def _stream(self) -> None:
        while not self._is_ending:
            try:
                for reply in self._stub.GenerateStream(_BYSTANDER, _TIMEOUT_S):
                    self._record("the bystander was retried" if reply.report.retries else "")
                    if self._is_ending:
                        return
                if reply.usage.completion_tokens != _BYSTANDER.max_tokens:
                    self._record("the bystander's answer was cut short")
            except grpc.RpcError as error:
                self._record(f"the bystander failed: {error.details()}")
                time.sleep(0.1)

    def _record(self, harm: str) -> None:
        with self._progress:
            now_s = time.monotonic()
            self._pause_s, self._last_token_s = (
                max(self._pause_s, now_s - self._last_token_s),
                now_s,
            )
            self._harm = self._harm or harm
            self._progress.notify_all()


def fuzz(grpc_address: str, url: str, cases: Iterable[FuzzCase]) -> Iterator[FuzzOutcome]:
    """Yields each case's outcome. The bystander has its own connection, which no case delays."""
    options = (*rpc.CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
    with (
        grpc.insecure_channel(grpc_address, options) as channel,
        grpc.insecure_channel(grpc_address, options) as bystander_channel,
        (bystander := _Bystander(InferenceStub(bystander_channel))).streaming(),
    ):
        for case in cases:
            _, earlier = bystander.settle()  # since making a case may have paused this process
            sent_s = time.monotonic()
            status, message = _post(url, case) if case.route.is_http else _call(channel, case)
            took_s = time.monotonic() - sent_s
            pause_s, harm = bystander.settle()
            yield FuzzOutcome(case, status, message, took_s, pause_s, harm or earlier)


def _post(url: str, case: FuzzCase) -> tuple[str, str]:
    request = urllib.request.Request(url + case.route.name, case.payload)
    try:
        with admin.direct_opener(None).open(request, timeout=_TIMEOUT_S) as response:
            response.read()
    except urllib.error.HTTPError as error:
        with error:
            return str(error.code), _error_message(error.read().decode())
    except OSError as error:
        return "no reply", str(error)
    return "OK", ""


def _error_message(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError):
        return body


def _call(channel: grpc.Channel, case: FuzzCase) -> tuple[str, str]:
    call = channel.unary_stream(f"/shoal.v1.Inference/{case.route.name}", bytes, bytes)
    try:
        for _ in call(case.payload, _TIMEOUT_S):
            pass
    except grpc.RpcError as error:
        return error.code().name, error.details() or ""
    return "OK", ""
