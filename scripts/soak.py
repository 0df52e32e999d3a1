"""Serves mixed traffic for a long time while workers restart, and fails if memory or file descriptors grow.

One prefill and one decode worker stay up throughout, and a second of each is killed or drained in turn.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.checkpoints import write_tiny_llama
from support.cluster import Cluster, Process
from support.traffic import ask, mixed_request, random_prompt

# The pool is small, so that it is full and evicting long before the warm-up ends.
FLAGS = ["--disaggregate", "always", "--threads", 1, "--max-model-len", 1024, "--kv-cache-memory", "1MiB"]
BURST = 4  # requests that arrive together
SAMPLES, PERIODS, RESTARTS = 200, 5, 6  # the first period is the warm-up
MIB_ALLOWED, DESCRIPTORS_ALLOWED = 8, 4


class Usage(NamedTuple):
    rss: float  # MiB
    pss: float
    descriptors: float

    def __str__(self) -> str:
        return f"{self.rss:6.1f} {self.pss:6.1f} {self.descriptors:3.0f}"


def usage_of(process: Process) -> Usage:
    handle = psutil.Process(process.pid)
    memory = handle.memory_full_info()
    return Usage(memory.rss / 2**20, memory.pss / 2**20, handle.num_fds())


def reach_high_water(cluster: Cluster) -> None:
    """A worker takes memory once for its widest logits, which a prefill worker seldom meets."""
    for max_tokens in (1, 2):  # run whole on the prefill workers, and on the decode workers
        body = dict(prompt=[random_prompt(f"{max_tokens} {n}", 600) for n in range(8)], max_tokens=max_tokens)
        ask(cluster, body | dict(echo=True, logprobs=1))


def send(cluster: Cluster, seed: int) -> None:
    rng = random.Random(seed)
    ask(cluster, mixed_request(seed, longest_reply=60), leave_after=rng.randint(1, 10) if rng.random() < 0.2 else None)


def restart(process: Process, turn: int) -> None:
    if turn % 4 < 2:
        process.kill()
    else:
        process.terminate()
    process.start()


def soak(cluster: Cluster, processes: dict[str, Process], seconds: float, rate: float) -> dict[str, list[Usage]]:
    history: dict[str, list[Usage]] = defaultdict(list)
    seeds, began, sent, restarts = itertools.count(), time.monotonic(), 0, 0
    with ThreadPoolExecutor(BURST) as clients:
        for sample in range(1, SAMPLES + 1):
            while sent < rate * seconds * sample / SAMPLES:
                time.sleep(max(0, began + sent / rate - time.monotonic()))
                burst = [clients.submit(send, cluster, next(seeds)) for _ in range(BURST)]
                if sample * (RESTARTS + 1) > (restarts + 1) * SAMPLES:
                    restart(processes[("decode 2", "prefill 2")[restarts % 2]], restarts)
                    restarts += 1
                sent += len([request.result() for request in burst])
            for name, process in processes.items():
                history[name].append(usage_of(process))
            if sample % (SAMPLES // 20) == 0:
                row = " | ".join(str(usages[-1]) for usages in history.values())
                print(f"{time.monotonic() - began:6.0f} s | {row}", flush=True)
    cluster.wait_ready()
    cluster.wait_clean()
    print(
        f"{sent} requests, {restarts} restarts, {cluster.metric('splitserve_worker_preemptions_total'):.0f} preemptions"
    )
    return history


def is_flat(name: str, usages: list[Usage]) -> bool:
    """Compares the period after the warm-up with the last. PSS is not judged: it moves when other processes do."""
    size = len(usages) // PERIODS
    periods = (usages[size : 2 * size], usages[-size:])
    early, late = (Usage(*map(statistics.median, zip(*period, strict=True))) for period in periods)
    flat = late.rss - early.rss <= MIB_ALLOWED and late.descriptors - early.descriptors <= DESCRIPTORS_ALLOWED
    print(f"{name:10} {early} -> {late}  {'flat' if flat else 'GREW'}")
    return flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=3, help="requests per second")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(write_tiny_llama(Path(folder)), 2, 2, flags=FLAGS) as cluster:
        processes = {"router": cluster.router}
        for role in ("prefill", "decode"):
            processes |= {f"{role} {number}": worker for number, worker in enumerate(cluster.role(role), 1)}
        print("RSS and PSS in MiB, and file descriptors, of:", ", ".join(processes), flush=True)
        reach_high_water(cluster)
        history = soak(cluster, processes, 60 * options.minutes, options.rate)
    # A restarted worker's figures depend on its age, so only those that stayed up are judged.
    verdicts = [is_flat(name, history[name]) for name in ("router", "prefill 1", "decode 1")]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
