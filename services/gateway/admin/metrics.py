"""Defines the Prometheus metrics.

Where vLLM has `vllm:NAME` with the same meaning, ours is `shoal_NAME`. Every label takes its values
from a fixed list, and none names a tenant or a worker.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shoal.services.infra import errors
from shoal.services.scheduler.core.messages import ROLES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
FAILURES: dict[type[BaseException], str] = {
    errors.InvalidRequestError: "invalid",
    errors.UnknownModelError: "invalid",
    errors.OverloadedError: "overloaded",
    errors.UnavailableError: "unavailable",
    errors.DeadlineError: "deadline",
    TimeoutError: "deadline",
    Exception: "internal",
}
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3.5, 6)]
_TOKENS = [2**power for power in range(19)]
MODEL_LABEL = "model_name"


class Metrics:
    """The counters and histograms that this gateway keeps for its own requests."""

    def __init__(self, model: str, recipes: Iterable[str]) -> None:
        self._model = model
        disable_created_metrics()
        self._registry = CollectorRegistry()
        histogram, counters, recipes = self._histogram, self._counters, {"exact", *recipes}
        self.ttft = histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.second_token = histogram("time_to_second_token_seconds", "From the first token")
        self.inter_token = histogram("inter_token_latency_seconds", "Between any two tokens")
        self.time_per_token = histogram(
            "request_time_per_output_token_seconds", "A request's mean gap"
        )
        self.e2e = histogram("e2e_request_latency_seconds", "From arrival to the last token")
        self.queue = histogram("request_queue_time_seconds", "Until prefill starts")
        self.prefill = histogram("request_prefill_time_seconds", "Computing the prompt")
        self.handoff = histogram("request_handoff_time_seconds", "Moving blocks, beyond prefill")
        self.first_step = histogram("request_first_token_time_seconds", "The step after a handoff")
        self.decode = histogram("request_decode_time_seconds", "From the first token to the last")
        self.prompt_length = histogram("request_prompt_tokens", "Prompt length", _TOKENS)
        self.answer_length = histogram("request_generation_tokens", "Answer length", _TOKENS)
        self.ended = counters(
            "request_success", "Requests ended", "finished_reason", ("stop", "length", "abort")
        )
        self.failed = counters("request_failure", "Requests failed", "reason", FAILURES.values())
        self.prompt_tokens = counters("prompt_tokens", "Prompt tokens", "recipe", recipes)
        self.answer_tokens = counters("generation_tokens", "Answer tokens", "recipe", recipes)
        self.filled = counters("filled_tokens", "Prompt tokens left predicted", "recipe", recipes)
        self.repaired = counters("repaired_tokens", "Prompt tokens repaired", "recipe", recipes)
        self.handoff_bytes = counters("handoff_bytes", "Bytes read", "transport", ("nixl", "grpc"))
        self.cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up")
        self.cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found cached")
        self.stale_hits = self._counter("stale_index_hits", "Hits that a worker no longer had")
        self.preemptions = self._counter("num_preemptions", "Requests that lost their blocks")
        self.handoff_failures = self._counter("handoff_failures", "Handoffs that failed")
        self.decode_failures = self._counter("decode_failures", "Attempts a decode worker failed")

    def render(self, status: Mapping[str, Any] | None) -> bytes:
        """Returns the text to scrape. `status` is None while the scheduler does not answer."""
        return generate_latest(self._registry) + generate_latest(
            _FleetCollector(self._model, status)
        )

    def _histogram(
        self, name: str, help_text: str, buckets: Iterable[float] = SECONDS
    ) -> Histogram:
        family = Histogram(
            f"shoal_{name}",
            help_text,
            [MODEL_LABEL],
            registry=self._registry,
            buckets=list(buckets),
        )
        return family.labels(self._model)

    def _counter(self, name: str, help_text: str) -> Counter:
        family = Counter(f"shoal_{name}", help_text, [MODEL_LABEL], registry=self._registry)
        return family.labels(self._model)

    def _counters(
        self, name: str, help_text: str, label: str, values: Iterable[str]
    ) -> dict[str, Counter]:
        family = Counter(f"shoal_{name}", help_text, [MODEL_LABEL, label], registry=self._registry)
        return {value: family.labels(self._model, value) for value in sorted(values)}


class _FleetCollector:
    """Turns the scheduler's status into metrics, which are the same on every gateway."""

    def __init__(self, model: str, status: Mapping[str, Any] | None) -> None:
        self._model = model
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield self._gauge("scheduler_up", "Whether the scheduler answers", status is not None)
        if status is None:
            return
        scheduler, usage = status["scheduler"], status["usage"]
        responding = [worker for worker in status["workers"] if worker["responding"]]

        def summed(field: str) -> dict[str, float]:
            return {r: sum(w[field] for w in responding if w["role"] == r) for r in ROLES}

        pinned, total = summed("pinned_blocks"), summed("total_blocks")
        waiting = scheduler["waiting_requests"] + summed("waiting_requests")["decode"]
        running, used = (
            summed("running_requests")["decode"],
            pinned["decode"] / max(total["decode"], 1),
        )
        yield self._gauge("index_up", "Whether the index works", not scheduler["index_problem"])
        yield self._gauge("num_requests_running", "Requests that have their blocks", running)
        yield self._gauge("num_requests_waiting", "Requests that wait for workers", waiting)
        yield self._gauge("kv_cache_usage_perc", "Decode blocks pinned, from 0 to 1", used)
        for kind, name, help_text, values in (
            (GaugeMetricFamily, "workers", "Workers that answer", summed("responding")),
            (GaugeMetricFamily, "workers_wanted", "As last scaled", status["scaling"]),
            (GaugeMetricFamily, "pinned_blocks", "Blocks that requests hold", pinned),
            (GaugeMetricFamily, "blocks", "Blocks that requests can hold", total),
            (GaugeMetricFamily, "cached_bytes", "On the device", summed("cached_bytes")),
            (CounterMetricFamily, "worker_seconds", "Time in service", _by_role(usage, "worker_s")),
            (CounterMetricFamily, "busy_seconds", "Time in steps", _by_role(usage, "busy_s")),
        ):
            family = kind(f"shoal_{name}", help_text, labels=[MODEL_LABEL, "role"])
            for role in ROLES:
                family.add_metric([self._model, role], values[role])
            yield family
        waits = CounterMetricFamily(
            "shoal_wait_seconds", "Time queued, by what was lacking", labels=[MODEL_LABEL, "cause"]
        )
        for cause in ("prefill", "decode", "memory"):
            waits.add_metric([self._model, cause], usage[f"wait_{cause}_s"])
        yield waits
        for name, help_text, field in (
            ("spec_decode_num_draft_tokens", "Tokens that speculation drafted", "drafted_tokens"),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that stood", "accepted_tokens"),
        ):
            counter = CounterMetricFamily(f"shoal_{name}", help_text, labels=[MODEL_LABEL])
            counter.add_metric([self._model], usage[field])
            yield counter
        yield from self._audit(status["audit"])

    def _audit(self, audits: Mapping[str, Mapping[str, Any]]) -> Iterator[Metric]:
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for kind, name, help_text, field in (
            (counter, "answers", "Answers replayed under exact", "answers"),
            (counter, "flipped_answers", "Of those, the ones with a flip", "flipped_answers"),
            (counter, "sure_tokens", "Their tokens of which exact was sure", "sure_tokens"),
            (counter, "flipped_tokens", "Of those, the ones that flipped", "flipped_tokens"),
            (gauge, "flip_lower_bound", "On the share of answers with a flip", "lower_bound"),
            (gauge, "default_replaced", "Whether a safer recipe serves in its place", "note"),
        ):
            family = kind(f"shoal_audit_{name}", help_text, labels=[MODEL_LABEL, "recipe"])
            for recipe, audit in sorted(audits.items()):
                value = bool(audit[field]) if field == "note" else audit[field]
                family.add_metric([self._model, recipe], float(value))
            yield family

    def _gauge(self, name: str, help_text: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"shoal_{name}", help_text, labels=[MODEL_LABEL])
        family.add_metric([self._model], float(value))
        return family


def _by_role(usage: Mapping[str, float], field: str) -> dict[str, float]:
    return {role: usage[f"{role}_{field}"] for role in ROLES}
