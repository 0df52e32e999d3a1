"""Times each feature at a usual size and at ten times that. Name one part to run only that, then any words of a row.

router   the router's CPU time for a request, against a worker that computes nothing
offline  the CPU time that `LLM` and `splitserve batch` spend on a request, outside the worker
worker   how much longer a real model takes with each feature than without
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from splitserve.server import LLM
from splitserve.server.cli import main
from support.api import CHAT, COMPLETIONS, ENDPOINTS, MESSAGES, RESPONSES, Offline, body_for, function, user
from support.chat_models import TEMPLATES, write_tokenizer
from support.checkpoints import SMALL_MODEL, write_tiny_llama
from support.cluster import Cluster
from support.fake_worker import FakeWorker
from support.pictures import asking, noise, saved, write_tiny_smolvlm

Json = dict[str, Any]
Case = Callable[[int], tuple[str, Json]]
SCALES = (1, 10)
LEAST_CPU_SECONDS = 0.2  # the kernel counts in hundredths
WORDS = "the quick brown fox jumps over a lazy dog and then it runs far away from home again".split()  # noqa: SIM905
serial = count()


def prose(tokens: int) -> str:
    return " ".join(random.choices(WORDS, k=tokens))


def schema(keys: int) -> Json:
    """No two are alike, so none comes from a cache."""
    properties = {f"key{number}": {"type": "string", "description": "Some words"} for number in range(keys)}
    return {"type": "object", "title": str(next(serial)), "properties": properties, "required": [*properties]}


def tools(number: int) -> list[Json]:
    return [function(f"tool{index}", schema(4), description=prose(20)) for index in range(number)]


def chat(prompt: int = 20, reply: int = 1, path: str = CHAT, **fields: Any) -> tuple[str, Json]:
    return path, body_for(path, prose(prompt), max_tokens=reply, **fields)


def turns(number: int) -> list[Json]:
    return [{"role": ("user", "assistant")[index % 2], "content": prose(25)} for index in range(number + 1)]


def endpoint(path: str, stream: bool) -> Case:
    return lambda k: chat(500 * k, 200 * k, path, stream=stream)


TEXT_CASES: dict[str, Case] = {
    "the least request": lambda k: chat(k, k),
    **{
        f"{path}, 500 in, 200 out{', streamed' * stream}": endpoint(path, stream)
        for path in ENDPOINTS
        for stream in (False, True)
    },
    "40 messages": lambda k: (CHAT, {"messages": turns(40 * k), "max_tokens": 1}),
    "40 messages, in Responses": lambda k: (RESPONSES, {"input": turns(40 * k), "max_output_tokens": 1}),
    "40 messages, counted": lambda k: (f"{MESSAGES}/count_tokens", {"messages": turns(40 * k)}),
    "40 messages, tokenised": lambda k: ("/tokenize", {"messages": turns(40 * k)}),
    "1,000 tokens, detokenised": lambda k: ("/detokenize", {"tokens": [*range(1000 * k)]}),
    "200 tokens with 20 logprobs, chat": lambda k: chat(reply=200 * k, logprobs=True, top_logprobs=20),
    "200 tokens with 20 logprobs, chat, streamed": lambda k: chat(
        reply=200 * k, logprobs=True, top_logprobs=20, stream=True
    ),
    "200 tokens with 20 logprobs, completions": lambda k: chat(reply=200 * k, path=COMPLETIONS, logprobs=20),
    "echo of 2,000 tokens, 1 logprob": lambda k: chat(2000 * k, 0, COMPLETIONS, echo=True, logprobs=1),
    "echo of 2,000 tokens, 20 logprobs": lambda k: chat(2000 * k, 0, COMPLETIONS, echo=True, logprobs=20),
    "n of 8, 500 in, 50 out": lambda k: chat(500, 50, n=8 * k),
    "16 prompts of 100": lambda k: (COMPLETIONS, {"prompt": [prose(100) for _ in range(16 * k)], "max_tokens": 1}),
    "6 stops, 200 out": lambda k: chat(reply=200 * k, stop=[f" the {number}" for number in range(6 * k)]),
    "100 logit biases": lambda k: chat(logit_bias=dict.fromkeys(range(100 * k), 1)),
    "10 tools": lambda k: chat(tools=tools(10 * k)),
    "10 tools, required": lambda k: chat(tools=tools(10 * k), tool_choice="required"),
    "a tool call of 200 tokens, streamed": lambda k: chat(reply=200 * k, tools=tools(1), stream=True, seed=1),
    "a schema of 20 keys": lambda k: chat(structured_outputs={"json": schema(20 * k)}),
    "a choice of 100": lambda k: chat(structured_outputs={"choice": [prose(3) for _ in range(100 * k)]}),
}
PHOTO = saved(noise(1024, 768), "JPEG")
IMAGE_CASES: dict[str, Case] = {
    "a 0.8-megapixel image": lambda k: (CHAT, {"messages": [asking(*[PHOTO] * k)], "max_tokens": 1}),
}


def chosen(cases: dict[str, Any]) -> dict[str, Any]:
    return {label: case for label, case in cases.items() if all(word in label for word in sys.argv[2:])}


def show(label: str, small: float, large: float, unit: str = "ms") -> None:
    print(f"{label:50}{small:9.2f} {unit}{large:10.2f} {unit} at ten times the size ({large / small:.1f}x)", flush=True)


def router(folder: Path) -> None:
    text = write_tokenizer(write_tiny_llama(folder / "text", max_position_embeddings=1 << 17), TEMPLATES["hermes"])
    for model, cases in [(text, TEXT_CASES), (write_tiny_smolvlm(folder / "images"), IMAGE_CASES)]:
        if chosen(cases):
            time_router(model, chosen(cases))


def time_router(model: Path, cases: dict[str, Case]) -> None:
    encode = Offline(model).encode
    words, call = encode(prose(2000)), encode('<tool_call>\n{"name": "tool0", "arguments": {"key0": "')

    def cost(case: Case, scale: int) -> float:
        began, requests = sum(process.cpu_times()[:4]), 0
        while (spent := sum(process.cpu_times()[:4]) - began) < LEAST_CPU_SECONDS:
            path, body = case(scale)
            reply = cluster.http.post(path, json=body)
            assert reply.is_success, reply.text
            requests += 1
        return 1000 * spent / requests

    with Cluster(model, 0, 0, flags=["--log-level", "warning"]) as cluster:
        process = psutil.Process(cluster.router.pid)
        with FakeWorker(cluster.router_address, cluster.checkpoint) as fake:
            fake.reply = lambda request: call + words if request.sampling.seed == 1 else words
            fake.joined.wait()
            for label, case in cases.items():
                cluster.http.post(case(1)[0], json=case(1)[1])
                show(label, *(cost(case, scale) for scale in SCALES))


def offline(folder: Path) -> None:
    model = write_tiny_llama(folder / "model")

    def cost(run: Callable[[], object], requests: int) -> float:
        began = time.process_time()
        run()
        return 1000 * (time.process_time() - began) / requests

    def library(size: int) -> float:
        return cost(lambda: llm.chat([[user(prose(20))] for _ in range(size)], max_tokens=4), size)

    def batch(size: int) -> float:
        source, target = folder / f"{size}.jsonl", folder / f"{size}.out.jsonl"
        lines = [{"custom_id": str(number), "url": CHAT, "body": chat(reply=4)[1]} for number in range(size)]
        source.write_text("\n".join(map(json.dumps, lines)))
        return cost(lambda: main(["batch", str(model), f"--input-file={source}", f"--output-file={target}"]), size)

    with LLM(model) as llm:
        show("LLM, each of 500 chats", *(library(500 * scale) for scale in SCALES))
    show("batch, each of 500 lines, with its start", *(batch(500 * scale) for scale in SCALES))


def worker(_: Path) -> None:
    def seconds(prompts: int, prompt: int, reply: int, **fields: Any) -> float:
        texts = [prose(prompt) for _ in range(prompts)]
        began = time.perf_counter()
        llm.generate(texts, max_tokens=reply, min_tokens=reply, temperature=0.8, **fields)
        return time.perf_counter() - began

    def keys(number: int) -> Json:
        return {"structured_outputs": {"json": schema(number)}}

    streams, scoring = (16, 8, 24), (1, 1000, 1)
    cases: dict[str, tuple[tuple[int, int, int], Json]] = {
        "20 logprobs": (streams, {"logprobs": 20}),
        "top_p and top_k": (streams, {"top_p": 0.9, "top_k": 50}),
        "penalties": (streams, {"repetition_penalty": 1.1, "frequency_penalty": 0.5}),
        "1,000 logit biases": (streams, {"logit_bias": dict.fromkeys(range(1000), 1)}),
        "a schema of 20 keys": (streams, keys(20)),
        "a schema of 200 keys": (streams, keys(200)),
        "a regex": (streams, {"structured_outputs": {"regex": r"(\w+ ){100}"}}),
        "echo, 1 logprob": (scoring, {"echo": True, "logprobs": 1}),
        "echo, 20 logprobs": (scoring, {"echo": True, "logprobs": 20}),
        "n of 16": (scoring, {"n": 16}),
    }
    with LLM(SMALL_MODEL, speculate="off") as llm:
        seconds(*streams)
        for label, (shape, fields) in chosen(cases).items():
            plain, featured = map(
                min, zip(*[(seconds(*shape), seconds(*shape, **fields)) for _ in range(2)], strict=True)
            )
            size = "{} x {} in, {} out".format(*shape)
            print(
                f"{label:24}{size:24}{plain:6.2f} s without,{featured:6.2f} s with ({featured / plain:.2f}x)",
                flush=True,
            )


if __name__ == "__main__":
    parts = {"router": router, "offline": offline, "worker": worker}
    for name in sys.argv[1:2] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
