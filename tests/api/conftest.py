from functools import cache

import anthropic
import openai
import pytest

from support.api import Offline
from support.chat_models import TEMPLATES, write_tokenizer
from support.checkpoints import SMALL_MODEL, write_tiny_llama
from support.cluster import Cluster
from support.fake_worker import FakeWorker, count_up


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A tiny random model with thinking tokens and Hermes tool calls."""
    return write_tokenizer(write_tiny_llama(tmp_path_factory.mktemp("thinker")), TEMPLATES["hermes"])


@pytest.fixture(scope="session")
def offline(tmp_path_factory):
    """A processor for each of `TEMPLATES`, and for "smol", whose real template ignores tools."""

    @cache
    def make(name):
        return Offline(
            SMALL_MODEL if name == "smol" else write_tokenizer(tmp_path_factory.mktemp(name), TEMPLATES[name])
        )

    return make


class Scripted:
    """A real router whose one worker says what the test tells it to."""

    def __init__(self, cluster, worker, encode):
        self.cluster, self.worker, self.encode = cluster, worker, encode
        self.http, self.model = cluster.http, cluster.model_name
        self.openai = openai.OpenAI(base_url=cluster.url + "/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0)

    def say(self, text):
        tokens = self.encode(text + "<|im_end|>")
        self.worker.reply = lambda _: tokens
        return tokens

    @property
    def last_request(self):
        return self.worker.submits[-1].request


@pytest.fixture(scope="package")
def scripted_server(thinker, offline):
    flags = ["--served-model-name", "org/thinker", "--stream-keepalive", 0.5, "--max-queued-requests", 256]
    with (
        Cluster(thinker, 0, 0, flags=flags) as cluster,
        FakeWorker(cluster.router_address, cluster.checkpoint) as worker,
    ):
        assert worker.joined.wait(10)
        yield Scripted(cluster, worker, offline("hermes").encode)


@pytest.fixture
def scripted(scripted_server):
    yield scripted_server
    worker = scripted_server.worker
    worker.reply, worker.hold_at, worker.step_seconds, worker.cached_tokens = count_up, None, 0.0, 0
    assert "Traceback" not in scripted_server.cluster.router.log
