"""What /metrics shows."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kerf.engine import Engine
from kerf.errors import KerfError
from kerf.request import Request

_GAUGES = {
    "waiting_requests": "Requests that wait for their turn",
    "running_requests": "Requests that are in the batch",
    "held_tokens": "Tokens of the KV cache that requests hold",
    "kept_tokens": "Tokens of the KV cache that only the prefix cache keeps",
}
_COUNTERS = {
    "steps": "Steps of the engine",
    "prompt_tokens": "Tokens of prompts",
    "cached_prompt_tokens": "Tokens of prompts that the prefix cache had",
    "generated_tokens": "Tokens generated",
    "preemptions": "Times that a request gave up its pages",
    "draft_tokens": "Tokens drafted for speculation",
    "accepted_draft_tokens": "Drafted tokens that were right",
}
_SECONDS = [first * 10.0**power for power in range(-3, 3) for first in (1, 2, 5)]


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.answers = Counter(
            "kerf_answers", "Answers by their HTTP status", ["status"], registry=self.registry
        )
        self._first, self._each = (
            Histogram(f"kerf_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
            for name, text in [
                ("first_token", "Time from a request to its first token"),
                ("token", "A request's mean time from one token to the next"),
            ]
        )

    def observe(self, request: Request) -> None:
        state = request._look(0, 0).state
        self._first.observe(state.first_token_seconds)
        if state.token_count > 1:
            span = state.last_token_seconds - state.first_token_seconds
            self._each.observe(span / (state.token_count - 1))

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "kerf_kv_tokens", "Tokens that the KV cache holds", self._engine.kv_tokens
        )
        with suppress(KerfError):  # /health tells of that.
            stats = self._engine.stats()._asdict()
            for name, text in _GAUGES.items():
                yield GaugeMetricFamily(f"kerf_{name}", text, stats[name])
            for name, text in _COUNTERS.items():
                yield CounterMetricFamily(f"kerf_{name}", text, stats[name])
