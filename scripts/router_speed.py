"""Measures the router without a model: streaming to 1,000 clients, idling, and placing among 200 workers."""

import asyncio
import json
import random
import resource
import statistics
import sys
import time
from pathlib import Path

import psutil
import uvloop

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from splitserve.configs.router import RouterConfig
from splitserve.engine.protocol.messages import Status
from splitserve.engine.protocol.request import Request
from splitserve.router.placement import Placement
from splitserve.router.registry import Registry, Worker
from support.checkpoints import SMALL_MODEL
from support.cluster import Cluster
from support.fake_worker import FakeWorker

CLIENTS, TOKENS, WORKERS, STEP_SECONDS = 1000, 200, 4, 0.025


class Client(asyncio.Protocol):
    """Only counts events, so that it leaves the processor to the router."""

    def __init__(self) -> None:
        self.events = 0
        self.closed = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: {")

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


async def chat(port: int) -> int:
    message = {"role": "user", "content": "Tell me a story."}
    body = json.dumps({"model": SMALL_MODEL, "messages": [message], "max_tokens": TOKENS, "stream": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    transport, client = await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port)
    transport.write(f"{head}\r\n\r\n{body}".encode())
    await client.closed
    return client.events


async def crowd(port: int) -> int:
    return sum(await asyncio.gather(*(chat(port) for _ in range(CLIENTS))))


def streaming() -> None:
    with Cluster(SMALL_MODEL, 0, 0, flags=["--log-level", "warning"]) as cluster:
        words = range(1000, 1000 + TOKENS)
        for _ in range(WORKERS):
            worker = FakeWorker(cluster.router_address, cluster.checkpoint, reply=lambda _: words)
            worker.step_seconds = STEP_SECONDS
            worker.__enter__().joined.wait()
        router = psutil.Process(cluster.router.pid)
        router.cpu_percent()
        time.sleep(5)
        print(f"idle with {WORKERS} workers: {router.cpu_percent():.1f}% of a core")
        began, used = time.monotonic(), sum(router.cpu_times()[:2])
        events = uvloop.run(crowd(cluster.port))
        seconds, used = time.monotonic() - began, sum(router.cpu_times()[:2]) - used
        tokens = cluster.metric("splitserve_generated_tokens_total")
        print(f"{CLIENTS} clients: {tokens / seconds:,.0f} tokens/s, in {events / seconds:,.0f} events/s")
        print(f"  on {used / seconds:.0%} of a core: {tokens / used:,.0f} tokens per CPU second")


def placing(length: int) -> None:
    checkpoint = Cluster(SMALL_MODEL).checkpoint
    registry, chance = Registry(checkpoint), random.Random(0)
    for index in range(200):
        registry.add(
            Worker(bytes([index]), FakeWorker("", checkpoint).info, Status("decode" if index % 4 else "prefill"))
        )
    placement, times = Placement(registry, RouterConfig()), []
    for _ in range(2000):  # half of each prompt is common, and soon on every worker: the slowest case for matching
        request = Request("", [*range(length // 2), *chance.choices(range(40000), k=length // 2)], 100)
        began = time.perf_counter()
        place = placement.choose(request)
        times.append(1000 * (time.perf_counter() - began))
        for worker in place or ():
            worker.foreign += 10
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"placing {length:,} tokens among 200 workers: median {median:.2f} ms, p99 {p99:.2f} ms")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    streaming()
    placing(2000)
    placing(8000)
