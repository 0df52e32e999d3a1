"""Prometheus metrics of the router, and of its workers as their heartbeats describe them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from .job import Job
from .registry import Registry
from .summary import Durations, Totals

SECONDS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

# Fields of a worker's Status.
WORKER_GAUGES = {
    "draining": "1 while the worker takes no new work",
    "running": "Requests that hold blocks",
    "waiting": "Requests in the worker's queue",
    "pending_tokens": "Prompt tokens still to compute or fetch",
    "blocks_in_use": "KV blocks that requests refer to",
    "blocks_cached": "KV blocks kept for reuse",
}
WORKER_COUNTERS = {
    "steps": "Engine steps",
    "tokens_computed": "Tokens run through the model",
    "tiles_encoded": "Image tiles run through the vision tower",
    "preemptions": "Requests that gave up their blocks to make room",
    "kv_bytes_sent": "Bytes of KV sent to other workers",
    "kv_bytes_received": "Bytes of KV received from other workers",
    "transfers_failed": "KV transfers that stalled or broke",
    "tokens_drafted": "Tokens that speculation proposed",
    "drafts_accepted": "Proposed tokens that the model drew too",
}


class Metrics:
    def __init__(self, workers: Registry) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(WorkerCollector(workers))
        ProcessCollector(registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"splitserve_{name}_seconds", meaning, buckets=SECONDS, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"splitserve_{name}", meaning, labels, registry=registry)

        self.first_token = seconds("time_to_first_token", "From submission to a request's first output")
        self.inter_token = seconds("inter_token", "Between a request's outputs")
        self.queue = seconds("queue", "Waiting for a worker's admission")
        self.transfer = seconds("transfer", "Waiting for KV from a prefill worker, where any was fetched")
        self.prefill = seconds("prefill", "Computing the prompt on the worker that samples")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that began")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that nobody had to compute")
        self.generated_tokens = counter("generated_tokens", "Tokens accepted from workers")
        self.requests = counter("requests", "Requests that ended", "outcome")
        self.failovers = counter("failovers", "Requests resumed because their worker died")
        self.moves = counter("moves", "Requests resumed for another reason, such as a drain")
        self.responses = counter("http_responses", "HTTP responses", "status")
        self.refusals = counter("refusals", "HTTP requests refused, by error code", "code")
        self.queued = Gauge("splitserve_queued_requests", "Requests waiting for a first token", registry=registry)
        self.active = Gauge("splitserve_active_requests", "Requests that have not ended", registry=registry)

    def began(self, job: Job, now: float) -> None:
        self.first_token.observe(now - job.submitted_at)
        self.prompt_tokens.inc(len(job.request.prompt))
        if start := job.start:
            self.cached_tokens.inc(max(0, start.cached_tokens))
            self.queue.observe(start.queue_seconds)
            self.prefill.observe(start.prefill_seconds)
            if start.transfer_seconds:
                self.transfer.observe(start.transfer_seconds)

    def totals(self) -> Totals:
        def read(metric: Collector, suffix: str) -> float:
            (family,) = metric.collect()
            return next(sample.value for sample in family.samples if sample.name.endswith(suffix))

        def durations(histogram: Histogram) -> Durations:
            return Durations(int(read(histogram, "_count")), read(histogram, "_sum"))

        return Totals(
            prompt_tokens=int(read(self.prompt_tokens, "_total")),
            cached_tokens=int(read(self.cached_tokens, "_total")),
            generated_tokens=int(read(self.generated_tokens, "_total")),
            first_token=durations(self.first_token),
            inter_token=durations(self.inter_token),
        )


class WorkerCollector(Collector):
    def __init__(self, workers: Registry) -> None:
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        labels = ["worker", "role"]
        rows = [([worker.info.id, worker.status.role], worker) for worker in self._workers]
        for kind, fields in ((GaugeMetricFamily, WORKER_GAUGES), (CounterMetricFamily, WORKER_COUNTERS)):
            for name, meaning in fields.items():
                family = kind(f"splitserve_worker_{name}", meaning, labels=labels)
                for values, worker in rows:
                    family.add_metric(values, getattr(worker.status, name))
                yield family
        pools = GaugeMetricFamily("splitserve_worker_blocks", "KV blocks in the pool", labels=labels)
        for values, worker in rows:
            pools.add_metric(values, worker.info.blocks_total)
        yield pools
