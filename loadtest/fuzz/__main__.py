"""Starts a service on loopback, and looks for a request that hurts it or another request."""

import argparse
import sys
import threading
import time
from contextlib import suppress

import psutil

from shoal.loadtest.fuzz.growth import case_of
from shoal.loadtest.fuzz.run import FuzzOutcome, fuzz
from shoal.loadtest.service import ChildService, running_service
from shoal.services.config.settings import Settings
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.sandbox.pool import IDLE_S
from shoal.services.infra.sandbox.processes import FORK_SERVER

_GIB = 2**30
_SETTINGS = {"recipe": "exact", "recipes": ["exact"], "max_context": 2048}
_WATCH_EVERY_S = 0.5
_SETTLE_S = IDLE_S + 3  # by when the service has freed all that it will
_FAILED = 3  # as for any other gate


class _MemoryCap:
    """Kills the service if it grows by too much, before it can exhaust the machine."""

    def __init__(self, service: ChildService, most_bytes: float) -> None:
        self._service = service
        self._first_bytes = self.peak_bytes = 0
        self._first_bytes = self.growth_bytes()
        self._most_bytes = most_bytes
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def was_passed(self) -> bool:
        return self.peak_bytes > self._most_bytes

    def growth_bytes(self) -> int:
        return _memory_bytes(self._service.processes()) - self._first_bytes

    def fork_server_bytes(self) -> int:
        """Returns the memory of the sandboxes' fork servers, which stay once they have started."""
        processes = self._service.processes()
        return _memory_bytes([p for p in processes if FORK_SERVER in p.cmdline()])

    def _watch(self) -> None:
        with suppress(psutil.Error):  # the service has ended
            while not self.was_passed:
                self.peak_bytes = max(self.peak_bytes, self.growth_bytes())
                time.sleep(_WATCH_EVERY_S)
            for process in self._service.processes():
                with suppress(psutil.Error):
                    process.kill()


def _memory_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss  # forked processes share most pages
    return total


def main() -> int:
    parser = argparse.ArgumentParser("python -m shoal.loadtest.fuzz", description=__doc__)
    add = parser.add_argument
    add("model", help="a Hugging Face name or a folder")
    add("--seed", type=int, default=0, help="of the first case; each further one has the next")
    add("--cases", type=int, default=500)
    add("--memory-gib", type=float, default=3, help="by which the service may grow")
    add("--pause-s", type=float, default=0.5, help="for which the bystander may pause")
    add("--refusal-s", type=float, default=2, help="that a refusal may take")
    options = parser.parse_args()
    prefill = 1 if open_checkpoint(options.model).spec.vision else 0  # which runs the encoder
    settings = Settings.model_validate({"model": options.model, "prefill": prefill, **_SETTINGS})
    cases = (case_of(options.seed + at, BODY_BYTES - 2**16) for at in range(options.cases))
    served, faults, pause_s, refusal_s = 0, 0, 0.0, 0.0
    with running_service(settings) as service:
        cap = _MemoryCap(service, options.memory_gib * _GIB)
        for outcome in fuzz(service.grpc, service.http, cases):
            if cap.was_passed:
                print(f"{outcome.case}: the service grew by over {options.memory_gib:g} GiB")
                return _FAILED
            served += outcome.status == "OK"
            pause_s = max(pause_s, outcome.pause_s)
            refusal_s = max(refusal_s, outcome.took_s * outcome.is_refusal)
            if fault := outcome.fault or _lateness(outcome, options.pause_s, options.refusal_s):
                faults += 1
                print(f"{outcome.case}: {fault}", flush=True)
        time.sleep(_SETTLE_S)
        print(
            f"{options.cases} cases, {served} served, {faults} faults. The longest pause was "
            f"{pause_s:.2f} s, and the slowest refusal {refusal_s:.2f} s. Memory grew by "
            f"{cap.peak_bytes / _GIB:.2f} GiB at most. At rest it is "
            f"{cap.growth_bytes() / _GIB:.2f} GiB up, of which fork servers take "
            f"{cap.fork_server_bytes() / _GIB:.2f}."
        )
    return _FAILED if faults else 0


def _lateness(outcome: FuzzOutcome, pause_s: float, refusal_s: float) -> str:
    if outcome.pause_s > pause_s:
        return f"the bystander paused for {outcome.pause_s:.2f} s"
    if outcome.is_refusal and outcome.took_s > refusal_s:
        return f"the refusal took {outcome.took_s:.2f} s"
    return ""


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ShoalError as error:
        sys.exit(f"shoal: {error}")
