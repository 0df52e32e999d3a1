"""The router's record of one request."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..engine.protocol.messages import Start
from ..engine.protocol.request import Request
from .stream import Stream

if TYPE_CHECKING:
    from .registry import Worker


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    stream: Stream
    index: int  # within the stream
    submitted_at: float
    generated: list[int] = field(default_factory=list)  # the accepted tokens, from which any worker can resume
    start: Start | None = None
    first_output_at: float | None = None
    last_output_at: float = 0.0
    failovers: int = 0  # workers that died under it
    idle_moves: int = 0  # moves since its last token

    # The current attempt. Without a worker, the job is waiting for one.
    ticket: int = 0
    worker: "Worker | None" = None
    source: "Worker | None" = None  # until the attempt's first output

    def attach(self, ticket: int, worker: "Worker", source: "Worker | None") -> None:
        self.ticket, self.worker, self.source = ticket, worker, source
        worker.jobs[ticket] = self
        if source is not None:
            source.fills += 1

    def release_source(self) -> None:
        if self.source is not None:
            self.source.fills -= 1
            self.source = None

    def detach(self) -> None:
        self.release_source()
        if self.worker is not None:
            del self.worker.jobs[self.ticket]
            self.worker = None
