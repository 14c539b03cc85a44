"""Defines the Prometheus metrics that name tenants and workers, which only an admin may see."""

from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from shoal.proto import worker_pb2 as pb
from shoal.services.gateway.admin.metrics import MODEL_LABEL, SECONDS


class PrivateMetrics:
    """Counts tokens by tenant, and latency by recipe and worker."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        self._prompt_tokens = self._by_tenant("prompt_tokens", "Prompt tokens")
        self._cached_tokens = self._by_tenant("cached_tokens", "Prompt tokens found cached")
        self._answer_tokens = self._by_tenant("generation_tokens", "Answer tokens")
        self._ttft = self._by_worker("time_to_first_token_seconds", "From arrival")
        self._time_per_token = self._by_worker("time_per_output_token_seconds", "The mean gap")
        self._workers: set[str] = set()

    def count_tokens(self, tenant: str, prompt: int, cached: int, answer: int) -> None:
        self._prompt_tokens.labels(self._model, tenant).inc(prompt)
        self._cached_tokens.labels(self._model, tenant).inc(cached)
        self._answer_tokens.labels(self._model, tenant).inc(answer)

    def observe_first_token(self, recipe: str, placement: pb.Placement, seconds: float) -> None:
        """Counts a time for the decode worker, and for the prefill worker if there was one."""
        self._observe(self._ttft, recipe, "decode", placement.decode.address, seconds)
        if placement.HasField("prefill"):
            self._observe(self._ttft, recipe, "prefill", placement.prefill.address, seconds)

    def observe_time_per_token(self, recipe: str, worker: str, seconds: float) -> None:
        self._observe(self._time_per_token, recipe, "decode", worker, seconds)

    def keep_workers(self, addresses: Collection[str]) -> None:
        """Drops the series of all other workers, since each restart brings a new address."""
        for gone in self._workers - set(addresses):
            self._workers.remove(gone)
            for family in (self._ttft, self._time_per_token):
                family.remove_by_labels({"worker": gone})

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _observe(
        self, family: Histogram, recipe: str, role: str, worker: str, seconds: float
    ) -> None:
        self._workers.add(worker)
        family.labels(self._model, recipe, role, worker).observe(seconds)

    def _by_tenant(self, name: str, help_text: str) -> Counter:
        labels = MODEL_LABEL, "tenant"
        return Counter(f"shoal_tenant_{name}", help_text, labels, registry=self._registry)

    def _by_worker(self, name: str, help_text: str) -> Histogram:
        labels = MODEL_LABEL, "recipe", "role", "worker"
        return Histogram(
            f"shoal_worker_{name}", help_text, labels, registry=self._registry, buckets=SECONDS
        )
