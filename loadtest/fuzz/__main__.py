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
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.infra.errors import ShoalError

_GIB = 2**30
_SETTINGS = {"recipe": "exact", "recipes": ["exact"], "prefill": 0, "max_context": 2048}
_WATCH_EVERY_S = 0.5
_SETTLE_S = 3
_FAILED = 3  # as for any other gate


class _MemoryCap:
    """It kills the whole service, and not the machine, if the service grows by too much."""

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
        total = 0
        for process in self._service.processes():
            with suppress(psutil.Error):
                total += process.memory_full_info().pss  # forked processes share most pages
        return total - self._first_bytes

    def _watch(self) -> None:
        with suppress(psutil.Error):  # the service has ended
            while not self.was_passed:
                self.peak_bytes = max(self.peak_bytes, self.growth_bytes())
                time.sleep(_WATCH_EVERY_S)
            for process in self._service.processes():
                with suppress(psutil.Error):
                    process.kill()


def main() -> int:
    parser = argparse.ArgumentParser("python -m shoal.loadtest.fuzz", description=__doc__)
    add = parser.add_argument
    add("model", help="a Hugging Face name or a folder")
    add("--seed", type=int, default=0, help="of the first case; each further one has the next")
    add("--cases", type=int, default=500)
    add("--memory-gib", type=float, default=3, help="by which the service may grow")
    add("--pause-s", type=float, default=0.5, help="for which the bystander may pause")
    add("--refusal-s", type=float, default=2, help="that a refusal may take")
    asked = parser.parse_args()
    settings = Settings.model_validate({"model": asked.model, **_SETTINGS})
    cases = (case_of(asked.seed + at, BODY_BYTES - 2**16) for at in range(asked.cases))
    served, faults, pause_s, refusal_s = 0, 0, 0.0, 0.0
    with running_service(settings) as service:
        cap = _MemoryCap(service, asked.memory_gib * _GIB)
        for outcome in fuzz(service.grpc, service.http, cases):
            if cap.was_passed:
                print(f"{outcome.case}: the service grew by over {asked.memory_gib:g} GiB")
                return _FAILED
            served += outcome.status == "OK"
            pause_s = max(pause_s, outcome.pause_s)
            refusal_s = max(refusal_s, outcome.took_s * outcome.is_refusal)
            if fault := outcome.fault or _lateness(outcome, asked.pause_s, asked.refusal_s):
                faults += 1
                print(f"{outcome.case}: {fault}", flush=True)
        time.sleep(_SETTLE_S)
        print(
            f"{asked.cases} cases, {served} served, {faults} faults. The longest pause was "
            f"{pause_s:.2f} s, and the slowest refusal {refusal_s:.2f} s. Memory grew by "
            f"{cap.peak_bytes / _GIB:.2f} GiB at most, and {cap.growth_bytes() / _GIB:.2f} in all."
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
