"""Sends a load: each request at its planned time, or a fixed number at once."""

import asyncio
import time
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.loadtest.generator.callers import Caller, Prompt
from shoal.loadtest.generator.outcomes import Gaps, Outcome
from shoal.loadtest.traffic.planned import PlannedCall, Turn
from shoal.loadtest.traffic.prompts import Message, PromptWriter
from shoal.services.infra.errors import OverloadedError, ShoalError

_LEAD_S = 0.05  # for writing the first prompt
_ERROR_CHARS = 300
_TEMPLATE_TOKENS = 12  # about so many come with an answer and the message after it


@dataclass
class _Conversation:
    """A conversation as far as it has come. Its turns take the lock in their order."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    messages: list[Message] = field(default_factory=list)
    tokens: int = 0  # by the server's count
    answered_s: float = 0


class LoadGenerator:
    """Sends requests and records what becomes of them.

    `outcomes` and `gaps` are current at every moment, and stay so if `run` is cancelled.
    """

    def __init__(
        self, caller: Caller, timeout_s: float, prompts: PromptWriter | None = None
    ) -> None:
        self.outcomes: list[Outcome] = []
        self.gaps = Gaps()
        self.short_answers = 0  # that ended before their planned length
        self._conversations: dict[int, _Conversation] = {}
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

        In an open loop no request waits for another, however slow the server is, except for the
        turn before it in a conversation.
        """
        self._start_s = time.perf_counter() + (0 if concurrency else _LEAD_S)
        async with asyncio.TaskGroup() as group:
            if concurrency:
                waiting = iter(requests)
                for _ in range(min(concurrency, len(requests))):
                    group.create_task(self._send_in_sequence(waiting, until_s))
                return
            for request in requests:
                text = "" if request.turn else self._prompts.text(request)
                await asyncio.sleep(request.at_s - self._now_s())
                group.create_task(self._sending(request, text, request.at_s))
                await asyncio.sleep(0)

    async def _send_in_sequence(
        self, waiting: Iterator[PlannedCall], until_s: float | None
    ) -> None:
        for request in waiting:
            text = "" if request.turn else self._prompts.text(request)
            if until_s is not None and self._now_s() > until_s:
                return
            await self._sending(request, text, self._now_s())

    def _sending(self, request: PlannedCall, text: str, at_s: float) -> Coroutine[Any, Any, Any]:
        if request.turn:
            return self._take_turn(request, request.turn, at_s)
        return self._send(request, text, at_s)

    async def _take_turn(self, request: PlannedCall, turn: Turn, at_s: float) -> None:
        """Sends the conversation so far, grown to the planned length by a tool's result."""
        if turn.number == 1 or turn.conversation not in self._conversations:
            self._conversations[turn.conversation] = _Conversation()
        conversation = self._conversations[turn.conversation]
        async with conversation.lock:
            if conversation.messages:
                new_tokens = request.prompt_tokens - conversation.tokens - _TEMPLATE_TOKENS
                conversation.messages.append(self._prompts.result(new_tokens))
                at_s = max(at_s, conversation.answered_s + turn.pause_s)
                await asyncio.sleep(at_s - self._now_s())
            else:
                conversation.messages = self._prompts.opening(request, turn.system_pieces)
            outcome, answer = await self._send(request, tuple(conversation.messages), at_s)
            conversation.messages.append({"role": "assistant", "content": answer or "Done."})
            conversation.tokens = outcome.prompt_tokens + outcome.output_tokens
            conversation.answered_s = self._now_s()

    async def _send(self, request: PlannedCall, prompt: Prompt, at_s: float) -> tuple[Outcome, str]:
        outcome = Outcome(at_s, request.prompt_tokens, request.tenant, lag_s=self._now_s() - at_s)
        outcome.turn, answer = request.turn.number if request.turn else None, ""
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
                answer = await self._caller.ask(prompt, request.output_tokens, outcome, on_token)
            outcome.status = "ok"
            self.short_answers += outcome.output_tokens < request.output_tokens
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
        return outcome, answer

    def _now_s(self) -> float:
        return time.perf_counter() - self._start_s
