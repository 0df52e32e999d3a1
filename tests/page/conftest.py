import time

import pytest
from tokenizers import Tokenizer

from splitserve.engine.protocol.messages import Output, Report, Start
from support.checkpoints import SMALL_MODEL
from support.cluster import Cluster
from support.fake_worker import FakeWorker


class Speaker(FakeWorker):
    """Says `text`. Its first token always costs 30 ms of transfer and 20 ms of prefill, with 16 tokens cached."""

    def __init__(self, cluster, role):
        super().__init__(cluster.router_address, cluster.checkpoint, role, self._say)
        self._tokenizer = Tokenizer.from_file(str(cluster.checkpoint.folder / "tokenizer.json"))

    @property
    def last_prompt(self):
        return self._tokenizer.decode(self.submits[-1].request.prompt)

    def give_up(self, reason):
        """Fails the latest request, which must be waiting at `hold_at`."""
        self.send(Report([Output(self.submits[-1].ticket, self.hold_at, [], finish="error", error=reason)]))

    def _say(self, request):
        return self._tokenizer.encode(self.text).ids

    def _start(self, request):
        time.sleep(0.06)
        return Start(cached_tokens=16, queue_seconds=0.01, transfer_seconds=0.03, prefill_seconds=0.02)


@pytest.fixture(scope="module")
def started():
    cluster = Cluster(SMALL_MODEL, 0, 0, flags=["--api-key", "alice", "--api-key", "bob", "--max-model-len", 2048])
    with cluster, Speaker(cluster, "decode") as cluster.worker:
        assert cluster.worker.joined.wait(10)
        yield cluster


@pytest.fixture
def cluster(started):
    """A real router, whose own client sends Alice's key, with one scripted worker."""
    started.worker.text, started.worker.hold_at = "Paris is the capital.", None
    return started
