"""The Prometheus metrics that `/metrics` shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from dllm_fast.engine.core import EngineCore
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics(Collector):
    """Counts requests as they end, and reads the engine's own counts whenever it is scraped."""

    def __init__(self, core: EngineCore, model: Model) -> None:
        self._core, self._forward = core, model.forward
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, text: str, label: str) -> Counter:
            return Counter(f"dllm_fast_{name}", text, [label], registry=self.registry)

        def clock(name: str, text: str) -> Histogram:
            return Histogram(f"dllm_fast_{name}", text, buckets=_SECONDS, registry=self.registry)

        self.requests = counter("requests", "By status; 499 if the client left.", "status")
        self.tokens = counter("tokens", "Of finished replies, as usage counts them.", "kind")
        self.reply_seconds = clock("reply_seconds", "From a request to the end of its reply.")
        self.first_text_seconds = clock("first_text_seconds", "To a stream's first chunk.")

    def collect(self) -> Iterator[Metric]:
        core, running = self._core, len(self._core.running)
        waiting = max(0, core.unfinished - running)  # the engine may have moved on in between
        yield GaugeMetricFamily("dllm_fast_waiting", "Choices with no room.", waiting)
        yield GaugeMetricFamily("dllm_fast_running", "Choices under way.", running)
        yield SummaryMetricFamily(
            "dllm_fast_pass_rows", "Rows in a pass.", core.passes_run, core.rows_run
        )
        if isinstance(self._forward, CachingForward):
            prompts = self._forward.shared_prompts
            yield GaugeMetricFamily(
                "dllm_fast_shared_tokens", "In cached shared examples.", prompts.tokens
            )
            yield CounterMetricFamily(
                "dllm_fast_primed_tokens", "Prefilled as shared examples.", prompts.prefilled_tokens
            )
            yield CounterMetricFamily(
                "dllm_fast_found_tokens", "Read from cached shared examples.", prompts.hit_tokens
            )
