"""Each stated limit refuses an input ten times over it, quickly and under a memory cap, while a stream goes on."""

import json
import socket
from contextlib import ExitStack, closing, suppress
from functools import reduce

import psutil
import pytest

from splitserve.configs.http import HttpConfig
from splitserve.engine.protocol.request import MAX_LOGPROBS
from splitserve.server.api.bodies import MAX_FIELD_BYTES
from splitserve.server.api.tokenize import MAX_DETOKENIZED
from splitserve.server.launch.connection import MAX_HEAD_BYTES
from splitserve.server.middleware.body import MAX_CONTAINERS, MAX_DEPTH
from splitserve.server.processing import task
from splitserve.server.processing.limits import most_counted
from support.checkpoints import TINY
from support.cluster import Cluster, wait_for

CONTEXT, BODY_BYTES = TINY["max_position_embeddings"], HttpConfig().max_body_size
QUEUED_REQUESTS, QUEUED_TOKENS, TOTAL_BODY_BYTES = 25, 1000, 2 * BODY_BYTES
HEADROOM_BYTES = 384 << 20
SECONDS = 5  # one second is the aim, on a machine that has nothing else to do
TEXT, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = {"role": "user", "content": "a"}


def text(**fields):
    return TEXT, {"prompt": "a"} | fields


def chat(**fields):
    return CHAT, {"messages": [HELLO]} | fields


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def schema(size):
    return {"type": "string", "description": "a" * size}


# By name: the limit, a request of a given size, and what its refusal must say.
LIMITS = {
    "body size": (BODY_BYTES, lambda size: text(prompt="a" * size), "body_too_large"),
    "nesting": (MAX_DEPTH, lambda size: text(user=reduce(lambda inner, _: [inner], range(size), 0)), "body_too_deep"),
    "containers": (MAX_CONTAINERS, lambda size: text(user=[[]] * size), "body_too_complex"),
    "context, in text": (CONTEXT, lambda size: text(prompt=" a" * size), "context_length_exceeded"),
    "context, in ids": (CONTEXT, lambda size: text(prompt=[5] * size), "context_length_exceeded"),
    "context, in a chat": (CONTEXT, lambda size: chat(messages=[HELLO | {"content": " a" * size}]), "context_length"),
    "messages": (task.MAX_MESSAGES, lambda size: chat(messages=[HELLO] * size), "messages"),
    "Anthropic messages": (
        task.MAX_MESSAGES,
        lambda size: (MESSAGES, {"messages": [HELLO] * size, "max_tokens": 1}),
        "messages",
    ),
    "input items": (task.MAX_MESSAGES, lambda size: (RESPONSES, {"input": [HELLO] * size}), "input"),
    "parts": (task.MAX_PARTS, lambda size: chat(messages=[HELLO | {"content": [{"text": ""}] * size}]), "content"),
    "tool calls": (task.MAX_PARTS, lambda size: chat(messages=[HELLO | {"tool_calls": [tool()] * size}]), "tool_calls"),
    "n": (task.MAX_N, lambda size: text(n=size), "`n`"),
    "prompts": (task.MAX_CHOICES, lambda size: text(prompt=["a"] * size), "prompts"),
    "prompts times n": (task.MAX_CHOICES, lambda size: text(prompt=["a"] * (size // 128), n=128), "times n"),
    "tools": (task.MAX_TOOLS, lambda size: chat(tools=[tool(f"f{number}") for number in range(size)]), "tools"),
    "a tool's name": (128, lambda size: chat(tools=[tool("f" * size)]), "name"),
    "the tools' size": (MAX_FIELD_BYTES, lambda size: chat(tools=[tool(parameters=schema(size))]), "bytes"),
    "a schema's size": (MAX_FIELD_BYTES, lambda size: text(structured_outputs={"json": schema(size)}), "bytes"),
    "a regex's size": (MAX_FIELD_BYTES, lambda size: text(structured_outputs={"regex": "a" * size}), "bytes"),
    "template arguments": (MAX_FIELD_BYTES, lambda size: chat(chat_template_kwargs=schema(size)), "bytes"),
    "stop strings": (task.MAX_STOPS, lambda size: text(stop=["a"] * size), "stop"),
    "a stop string's length": (task.MAX_STOP_LENGTH, lambda size: text(stop="a" * size), "stop"),
    "stop ids": (task.MAX_STOPS, lambda size: text(stop_token_ids=[5] * size), "stop_token_ids"),
    "logit biases": (task.MAX_LOGIT_BIASES, lambda size: text(logit_bias=dict.fromkeys(range(size), 1)), "logit_bias"),
    "logprobs": (MAX_LOGPROBS, lambda size: text(logprobs=size), "logprobs"),
    "echoed logprobs": (
        task.MAX_PROMPT_LOGPROBS,
        lambda size: text(prompt=[[5] * (size // 256 // 21 + 1)] * 2, n=128, echo=True, logprobs=20),
        "echo would return",
    ),
    "the cache salt": (1024, lambda size: text(cache_salt="a" * size), "cache_salt"),
    "tokens to count": (most_counted(CONTEXT), lambda size: ("/tokenize", {"prompt": "1" * size}), "on counting"),
    # Ten times as many do not fit in a body, and this limit is not to be mistaken for that one.
    "tokens to spell": (MAX_DETOKENIZED, lambda size: ("/detokenize", {"tokens": [5] * (size // 3)}), "`tokens`"),
    "queued requests": (QUEUED_REQUESTS, lambda size: text(prompt=["a"] * size), "overloaded"),
    "queued tokens": (QUEUED_TOKENS, lambda size: text(prompt=[[5] * 2000] * (size // 2000)), "overloaded"),
}


@pytest.fixture(scope="module")
def cluster(tiny_model):
    queue = ["--max-queued-requests", QUEUED_REQUESTS, "--max-queued-tokens", QUEUED_TOKENS]
    flags = [*queue, "--max-total-body-size", TOTAL_BODY_BYTES, "--max-num-seqs", 1, "--threads", 1]
    with Cluster(tiny_model, 0, 0, 1, flags) as cluster:
        cluster.complete("a", max_tokens=1)
        router = psutil.Process(cluster.router.pid)
        router.rlimit(psutil.RLIMIT_DATA, (router.memory_info().data + HEADROOM_BYTES,) * 2)
        yield cluster


@pytest.fixture(autouse=True)
def a_stream_goes_on(cluster):
    """Its choices run one after another, so it outlasts a test and keeps the queue from being empty."""
    wait_for(lambda: not cluster.metric("splitserve_active_requests"))
    before = cluster.metric("splitserve_generated_tokens_total")
    with closing(cluster.stream("a", n=20, max_tokens=2000, ignore_eos=True, return_token_ids=True)) as events:
        received = len(next(events)["choices"][0]["token_ids"])
        yield
        generated = cluster.metric("splitserve_generated_tokens_total")
        while received <= generated - before:
            received += len(next(events)["choices"][0]["token_ids"])


@pytest.mark.parametrize("name", LIMITS)
def test_ten_times_over_a_limit(cluster, name):
    limit, request, complaint = LIMITS[name]
    path, body = request(10 * limit)
    response = cluster.http.post(path, content=json.dumps(body, separators=",:"))
    print(f"{name}: refused in {response.elapsed.total_seconds():.3f} s")
    assert response.status_code in (400, 413, 429) and complaint in response.text, response.text[:300]
    assert response.elapsed.total_seconds() < SECONDS


def test_ten_times_over_the_body_size_with_no_stated_length(cluster):
    response = cluster.http.post(TEXT, content=iter([b" " * BODY_BYTES] * 10))
    print(f"chunked: refused in {response.elapsed.total_seconds():.3f} s")
    assert response.status_code == 413 and response.elapsed.total_seconds() < SECONDS


def test_ten_times_over_the_size_of_a_head(cluster):
    with socket.create_connection(("127.0.0.1", cluster.port), SECONDS) as client:
        with suppress(ConnectionError):
            client.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(10 * MAX_HEAD_BYTES, b"a"))
        assert b"larger than the limit" in client.recv(1000)


def test_ten_times_over_the_size_of_all_open_bodies(cluster):
    head = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nContent-Length: {BODY_BYTES}\r\n\r\n".encode()
    count, admitted = 10 * TOTAL_BODY_BYTES // BODY_BYTES, TOTAL_BODY_BYTES // BODY_BYTES
    before = cluster.metric("splitserve_refusals_total", code="overloaded")
    with ExitStack() as clients:
        for _ in range(count):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", cluster.port), SECONDS))
            client.sendall(head + b" " * (BODY_BYTES - 1000))
        refused = before + count - admitted
        wait_for(lambda: cluster.metric("splitserve_refusals_total", code="overloaded") >= refused, SECONDS)
