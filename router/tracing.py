"""OpenTelemetry spans. They are written when a request ends, from times already known, so tokens pay nothing."""

import time

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from .job import Job
from .timeline import phases


class Tracing:
    def __init__(self, endpoint: str) -> None:
        self._provider = TracerProvider(resource=Resource.create({"service.name": "splitserve"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=2)))
        trace.set_tracer_provider(self._provider)  # FastAPI adds the HTTP span, under the client's `traceparent`
        self._tracer = self._provider.get_tracer("splitserve")
        self._parents: dict[Job, context.Context] = {}

    def begin(self, job: Job) -> None:
        self._parents[job] = context.get_current()

    def end(self, job: Job, outcome: str) -> None:
        now, now_ns = time.monotonic(), time.time_ns()

        def wall(moment: float) -> int:
            return now_ns - int((now - moment) * 1e9)

        attributes = {
            "gen_ai.request.id": job.request.id,
            "gen_ai.usage.input_tokens": len(job.request.prompt),
            "gen_ai.usage.output_tokens": len(job.generated),
            "splitserve.outcome": outcome,
            "splitserve.failovers": job.failovers,
        }
        parent = self._parents.pop(job)
        request = self._tracer.start_span("request", parent, attributes=attributes, start_time=wall(job.submitted_at))
        for name, begin, end in phases(job, now):
            self._tracer.start_span(name, trace.set_span_in_context(request), start_time=wall(begin)).end(wall(end))
        request.end(now_ns)

    def close(self) -> None:
        self._provider.shutdown()
