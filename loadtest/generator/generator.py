"""Sends a load: each request at its planned time, or a fixed number at once."""

import asyncio
import time
from collections.abc import Iterator, Sequence

from shoal.loadtest.generator.callers import Caller
from shoal.loadtest.generator.outcomes import Gaps, Outcome
from shoal.loadtest.traffic.planned import PlannedCall
from shoal.loadtest.traffic.prompts import PromptWriter
from shoal.services.infra.errors import OverloadedError, ShoalError

_LEAD_S = 0.05  # for writing the first prompt
_ERROR_CHARS = 300


class LoadGenerator:
    """Sends requests and records what becomes of them.

    `outcomes` and `gaps` are current at every moment, and stay so if `run` is cancelled.
    """

    def __init__(
        self, caller: Caller, timeout_s: float, prompts: PromptWriter | None = None
    ) -> None:
        self.outcomes: list[Outcome] = []
        self.gaps = Gaps()
        self._caller = caller
        self._timeout_s = timeout_s
        self._prompts = prompts or PromptWriter()
        self._start_s = 0.0

    async def run(
        self,
        requests: Sequence[PlannedCall],
        concurrency: int | None = None,
        until_s: float | None = None,
    ) -> None:
        """Sends the requests in an open loop, or with `concurrency` in a closed one.

        In an open loop no request waits for another, however slow the server is.
        """
        self._start_s = time.perf_counter() + (0 if concurrency else _LEAD_S)
        async with asyncio.TaskGroup() as group:
            if concurrency:
                waiting = iter(requests)
                for _ in range(min(concurrency, len(requests))):
                    group.create_task(self._send_in_sequence(waiting, until_s))
                return
            for request in requests:
                text = self._prompts.text(request)
                await asyncio.sleep(request.at_s - self._now_s())
                group.create_task(self._send(request, text, request.at_s))
                await asyncio.sleep(0)

    async def _send_in_sequence(
        self, waiting: Iterator[PlannedCall], until_s: float | None
    ) -> None:
        for request in waiting:
            text = self._prompts.text(request)
            if until_s is not None and self._now_s() > until_s:
                return
            await self._send(request, text, self._now_s())

    async def _send(self, request: PlannedCall, text: str, at_s: float) -> None:
        outcome = Outcome(at_s, request.prompt_tokens, request.tenant, lag_s=self._now_s() - at_s)
        self.outcomes.append(outcome)
        last_s = 0.0

        def on_token() -> None:
            nonlocal last_s
            before_s, last_s = last_s, self._now_s() - at_s
            outcome.output_tokens += 1
            if outcome.ttft_s is None:
                outcome.ttft_s = last_s
            else:
                self.gaps.add(last_s - before_s)

        try:
            async with asyncio.timeout(self._timeout_s):
                await self._caller.ask(text, request.output_tokens, outcome, on_token)
            outcome.status = "ok"
        except TimeoutError:
            outcome.status, outcome.error = "failed", f"no whole answer in {self._timeout_s:g} s"
        except ShoalError as error:
            outcome.status = "refused" if isinstance(error, OverloadedError) else "failed"
            outcome.error = str(error)[:_ERROR_CHARS].encode(errors="replace").decode()
        finally:
            outcome.total_s = self._now_s() - at_s
            if outcome.ttft_s is not None and outcome.output_tokens > 1:
                outcome.tbt_s = (last_s - outcome.ttft_s) / (outcome.output_tokens - 1)
            if outcome.ttft_s is not None and outcome.status != "ok":  # as if a token came now
                stalled_s = (outcome.total_s - outcome.ttft_s) / max(outcome.output_tokens, 1)
                outcome.tbt_s = max(outcome.tbt_s or 0, stalled_s)

    def _now_s(self) -> float:
        return time.perf_counter() - self._start_s
