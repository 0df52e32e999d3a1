"""Measures what the API costs. Name one part to run only that.

schema     throughput of 16 users with a JSON schema, over their throughput without one
streaming  the cost of a streamed token early and late in a reply
bodies     how long the largest bodies take to answer, and how long /health waits meanwhile
"""

import asyncio
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from splitserve.router.stream import Stream, Update
from splitserve.server.api.bodies import decode
from splitserve.server.api.chat import ChatBody, ChatWriter
from splitserve.server.api.completions import CompletionBody, CompletionWriter
from splitserve.server.api.messages import MessagesBody, MessagesWriter
from splitserve.server.api.responses import ResponsesBody, ResponsesWriter
from splitserve.server.output.generation import Generation
from support.api import CHAT, COMPLETIONS, MESSAGES, NOTE, RESPONSES, Offline, body_for, function, user
from support.checkpoints import SMALL_MODEL
from support.cluster import Cluster
from support.fake_worker import FakeWorker

USERS, REPLY_TOKENS = 16, 128
TEXT = {"type": "string"}
PERSON = {"name": TEXT, "age": {"type": "integer"}, "city": TEXT, "story": TEXT}
PEOPLE = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": PERSON, "required": [*PERSON]}}


def schema() -> None:
    def throughput(**fields: Any) -> float:
        def ask(number: int) -> int:
            body = body_for(CHAT, f"Describe {number + 20} people, as JSON.", max_tokens=REPLY_TOKENS, **fields)
            sampling = {"temperature": 0.8, "top_p": 0.95, "cache_salt": str(began)}
            return cluster.http.post(CHAT, json=body | sampling).json()["usage"]["completion_tokens"]

        began = time.monotonic()
        return sum(users.map(ask, range(USERS))) / (time.monotonic() - began)

    model, flags = "HuggingFaceTB/SmolLM2-360M-Instruct", ["--max-model-len", 2048, "--log-level", "warning"]
    with Cluster(model, 0, 0, 1, flags) as cluster, ThreadPoolExecutor(USERS) as users:
        throughput(structured_outputs={"json": PEOPLE})  # a worker builds its token trie for the first grammar
        pairs = [(throughput(ignore_eos=True), throughput(structured_outputs={"json": PEOPLE})) for _ in range(3)]
        free, held = map(statistics.median, zip(*pairs, strict=True))
        print(f"{USERS} users: {free:.0f} tokens/s free, {held:.0f} with a schema: {held / free:.0%}")


async def streaming() -> None:
    model = Offline(SMALL_MODEL)
    words = model.encode("The quick brown fox jumps over the lazy dog. " * 900)
    call = model.encode('<tool_call>\n{"name": "note", "arguments": {"text": "')
    for label, kind, writer_kind, fields, tokens in [
        ("chat", ChatBody, ChatWriter, body_for(CHAT, "Hi"), words),
        ("chat, 4 stops", ChatBody, ChatWriter, body_for(CHAT, "Hi", stop=["\n\n", "END", " that", "</"]), words),
        ("chat, a tool call", ChatBody, ChatWriter, body_for(CHAT, "Hi", tools=[NOTE]), call + words),
        ("completions", CompletionBody, CompletionWriter, body_for(COMPLETIONS, "Hi"), words),
        ("responses", ResponsesBody, ResponsesWriter, body_for(RESPONSES, "Hi"), words),
        ("messages", MessagesBody, MessagesWriter, body_for(MESSAGES, "Hi"), words),
    ]:
        body, stream, times = decode(json.dumps(fields | {"stream": True}).encode(), kind), Stream(), []
        generation = Generation(model.processor, model.processor.prepare(body.task(), 8192), stream)
        writer = writer_kind(body, generation, SMALL_MODEL)
        for token in tokens:
            stream.put(Update(0, [token]))
            began = time.perf_counter()
            writer.chunk(*await generation.read())
            times.append(1e6 * (time.perf_counter() - began))
        early, late = (statistics.median(times[middle - 50 : middle + 50]) for middle in (100, 8000))
        print(f"{label}: {early:.1f} µs a token at 100 tokens, {late:.1f} at 8,000")


def bodies() -> None:
    size = (8 << 20) - 4096
    wide = {"properties": {f"key{number}": TEXT for number in range(15_000)}}
    cases = {
        "prose": (CHAT, {"messages": [user("Some words. " * (size // 12))]}),
        "control tokens": (CHAT, {"messages": [user("<|im_end|>" * (size // 10))]}),
        "near misses": (CHAT, {"messages": [user("<" * size)]}),
        "one long word": (COMPLETIONS, {"prompt": "a" * size}),
        "token ids": (COMPLETIONS, {"prompt": [1] * (size // 2)}),
        "empty prompts": (COMPLETIONS, {"prompt": [""] * (size // 3)}),
        "null fields": (COMPLETIONS, {"prompt": "a"} | dict.fromkeys(map(str, range(size // 14)))),
        "logit biases": (COMPLETIONS, {"prompt": "a", "logit_bias": dict.fromkeys(range(size // 11), 1)}),
        "messages": (CHAT, {"messages": [user("a")] * 90_000}),
        "a schema's keys": (CHAT, body_for(CHAT, "a", tools=[function("f", dict.fromkeys(range(size // 11), 1))])),
        "a wide schema": (COMPLETIONS, {"prompt": "a", "structured_outputs": {"json": wide}}),
        "tokenize": ("/tokenize", {"prompt": "Some words. " * (size // 12)}),
        "detokenize": ("/detokenize", {"tokens": [5000] * (1 << 20)}),
    }
    with (
        Cluster(SMALL_MODEL, 0, 0, flags=["--log-level", "warning"]) as cluster,
        FakeWorker(cluster.router_address, cluster.checkpoint, reply=lambda _: [2]) as worker,
        ThreadPoolExecutor(1) as sender,
    ):
        worker.joined.wait()
        for label, (path, fields) in cases.items():
            reply = sender.submit(cluster.http.post, path, content=json.dumps(fields, separators=(",", ":")))
            waits = [0.0]
            while not reply.done():
                waits.append(cluster.http.get("/health").elapsed.total_seconds())
                time.sleep(0.005)
            status, seconds = reply.result().status_code, reply.result().elapsed.total_seconds()
            print(f"{label}: {status} in {seconds:.2f} s; /health took at most {1000 * max(waits):.0f} ms")


if __name__ == "__main__":
    parts = {"schema": schema, "streaming": lambda: asyncio.run(streaming()), "bodies": bodies}
    for name in sys.argv[1:] or parts:
        parts[name]()
