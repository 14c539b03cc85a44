"""Times each answer as its tokens reach the gateway, whenever its client may read them."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.capacity.model import percentile
from shoal.services.capacity.usage import RECENT_S
from shoal.services.capacity.verdict import Symptoms
from shoal.services.gateway.admin.metrics import FAILURES, Metrics
from shoal.services.gateway.admin.private_metrics import PrivateMetrics
from shoal.services.gateway.admin.recent import RecentCounts
from shoal.services.scheduler.core.tenants import Tier

_MOST_RECENT = 5000
# Up to so many of a prompt's last tokens are never cached: the probe's, and the rest of a block.
_ALWAYS_COMPUTED = 160


class RequestTimer:
    """Times one answer, and records it in the metrics, which count it as a request."""

    def __init__(
        self,
        metrics: Metrics,
        private_metrics: PrivateMetrics,
        tier: Tier,
        recent: deque["RequestTimer"],
        token_counts: RecentCounts,
        started_s: float,
    ) -> None:
        self.started_s = self.first_s = self.last_s = started_s
        self.report = Report()
        self.prompt_tokens = 0
        self.answer_tokens = 0
        self.finish_reason = "abort"
        self.notes: list[str] = []  # the scheduler's, for the report
        self._preempted = False
        self._decode_address = ""
        self._metrics = metrics
        self._private_metrics = private_metrics
        self._tier = tier
        self._recent = recent
        self._token_counts = token_counts

    @property
    def ttft_s(self) -> float:
        return self.first_s - self.started_s

    @property
    def tbt_s(self) -> float | None:
        """The mean time between tokens, once there are two."""
        gaps = self.answer_tokens - 1
        return (self.last_s - self.first_s) / gaps if gaps > 0 else None

    def symptoms(self) -> Symptoms:
        """Returns what the status's verdict needs to know of this answer."""
        return Symptoms(
            self.report.prefill_s,
            self.report.handoff_s,
            self.ttft_s > (self._tier.ttft_target_s or math.inf),
            (self.tbt_s or 0) > (self._tier.tbt_target_s or math.inf),
            self._preempted,
        )

    def on_token(self, token: pb.Token, placement: pb.Placement) -> None:
        metrics, before_s, self.last_s = self._metrics, self.last_s, time.monotonic()
        if token.HasField("report"):
            self._decode_address = placement.decode.address
            if token.report.transport in metrics.handoff_bytes:
                metrics.handoff_bytes[token.report.transport].inc(1024 * token.report.handoff_kib)
            expected = min(placement.indexed_tokens, self.prompt_tokens - _ALWAYS_COMPUTED)
            metrics.stale_hits.inc(token.report.cached_tokens < expected)
        if self.answer_tokens == 0:
            self._on_first_token(token.report, placement)
        else:
            metrics.inter_token.observe(self.last_s - before_s)
        if self.answer_tokens == 1:
            metrics.second_token.observe(self.last_s - before_s)
        self.answer_tokens += 1
        self.report.mended_tokens += token.mended_tokens
        metrics.answer_tokens[self.report.recipe].inc()
        self._token_counts.count(self.report.recipe, self.last_s)

    def on_failure(self, failure: pb.Setback, placement: pb.Placement) -> None:
        """Counts an attempt that was preempted, or on which a worker failed."""
        if not failure.failed_worker:
            self._preempted = True
            self._metrics.preemptions.inc()
        elif failure.failed_worker == placement.prefill.name:
            self._metrics.handoff_failures.inc()
        else:
            self._metrics.decode_failures.inc()

    def on_end(self) -> None:
        metrics = self._metrics
        metrics.ended["stop" if self.finish_reason == "tool_calls" else self.finish_reason].inc()
        if self.finish_reason != "abort":
            metrics.e2e.observe(self.last_s - self.started_s)
            metrics.decode.observe(self.last_s - self.first_s)
            metrics.answer_length.observe(self.answer_tokens)
            if self.tbt_s is not None:
                metrics.time_per_token.observe(self.tbt_s)
                self._private_metrics.observe_time_per_token(
                    self.report.recipe, self._decode_address, self.tbt_s
                )

    def _on_first_token(self, report: Report, placement: pb.Placement) -> None:
        metrics, self.report, self.first_s = self._metrics, report, self.last_s
        # Whatever was not spent computing or moving blocks was spent getting to it.
        busy_s = report.prefill_s + report.handoff_s + report.first_token_s
        report.queue_s = max(self.ttft_s - busy_s, 0.0)
        self._recent.append(self)
        metrics.ttft.observe(self.ttft_s)
        self._private_metrics.observe_first_token(report.recipe, placement, self.ttft_s)
        metrics.queue.observe(report.queue_s)
        metrics.prefill.observe(report.prefill_s)
        if report.transport != "none":
            metrics.handoff.observe(report.handoff_s)
            metrics.first_step.observe(report.first_token_s)
        metrics.prompt_length.observe(self.prompt_tokens)
        metrics.prompt_tokens[report.recipe].inc(self.prompt_tokens)
        metrics.filled[report.recipe].inc(report.filled_tokens)
        metrics.repaired[report.recipe].inc(report.repaired_tokens)
        metrics.cache_queries.inc(self.prompt_tokens)
        metrics.cache_hits.inc(report.cached_tokens)


class CallTimers:
    """The timers of one call's answers, which all start when the call arrives."""

    def __init__(self, new_timer: Callable[[float], RequestTimer]) -> None:
        self.started_s = time.monotonic()
        self.answers: list[RequestTimer] = []
        self._new_timer = new_timer

    @property
    def are_finished(self) -> bool:
        return all(timer.finish_reason != "abort" for timer in self.answers)

    def add(self, prompt_tokens: int) -> RequestTimer:
        self.answers.append(timer := self._new_timer(self.started_s))
        timer.prompt_tokens = prompt_tokens
        return timer

    def on_end(self) -> None:
        for timer in self.answers:
            timer.on_end()


class RequestStats:
    """Keeps one gateway's metrics, and its recent requests for the status."""

    def __init__(self, metrics: Metrics, private_metrics: PrivateMetrics) -> None:
        self.metrics = metrics
        self.private_metrics = private_metrics
        self._recent: deque[RequestTimer] = deque(maxlen=_MOST_RECENT)
        self._token_counts = RecentCounts(RECENT_S, time.monotonic())
        self._errors = RecentCounts(RECENT_S, time.monotonic())

    @contextmanager
    def time_call(self, tier: Tier) -> Iterator[CallTimers]:
        """Yields a call's timers, and counts how the call ends."""
        timers = CallTimers(
            partial(
                RequestTimer,
                self.metrics,
                self.private_metrics,
                tier,
                self._recent,
                self._token_counts,
            )
        )
        try:
            yield timers
        except Exception as error:
            reason = next(name for kind, name in FAILURES.items() if isinstance(error, kind))
            self.metrics.failed[reason].inc()
            self._errors.count(reason, time.monotonic())
            raise
        except BaseException:  # the client left, perhaps with its last token
            timers.on_end()
            raise
        timers.on_end()

    def recent(self) -> list[RequestTimer]:
        """Returns the answers that have had a token in the last `RECENT_S`."""
        since_s = time.monotonic() - RECENT_S
        return [timer for timer in self._recent if timer.last_s >= since_s]

    def summary(self) -> dict[str, Any]:
        """Describes the last `RECENT_S`, for the status."""
        timers, now_s = self.recent(), time.monotonic()
        prompt_tokens = sum(timer.prompt_tokens for timer in timers)
        cached_tokens = sum(timer.report.cached_tokens for timer in timers)
        return {
            "requests": len(timers),
            "recipes": dict(Counter(timer.report.recipe for timer in timers).most_common()),
            "errors": dict(self._errors.totals(now_s).most_common()),
            "output_tokens_per_s": self._token_counts.per_second(now_s),
            "ttft_s": _percentiles([timer.ttft_s for timer in timers]),
            "tbt_s": _percentiles([timer.tbt_s for timer in timers if timer.tbt_s is not None]),
            "hit_rate": cached_tokens / max(prompt_tokens, 1),
        }


def _percentiles(values: list[float]) -> dict[str, float] | None:
    values.sort()
    return {"p50": percentile(values, 0.5), "p90": percentile(values, 0.9)} if values else None
