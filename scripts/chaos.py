"""Runs mixed requests on two prefill and two decode workers while it kills them, freezes them and cuts their links.

It fails if a request is lost or hangs, if an answer differs from one uncached worker's in any bit, or if a block
leaks. Requests come in waves, and each wave meets one or two faults. The seed fixes the requests and the faults.
"""

import argparse
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.checkpoints import write_tiny_llama
from support.cluster import START_SECONDS, Cluster, wait_for
from support.relay import RelayedWorker, relayed_workers
from support.traffic import Answer, ask, mixed_request

WAVE = 25
PEER_TIMEOUT = 2
FLAGS = ["--threads", 1, "--max-model-len", 1024, "--peer-timeout", PEER_TIMEOUT]
SPLIT_FLAGS = [*FLAGS, "--disaggregate", "always", "--kv-cache-memory", "1MiB"]  # small enough to preempt
FAULTS = ["kill", "terminate", "freeze", "cut router link", "stall router link"]
KV_FAULTS = ["cut KV link", "stall KV link"]


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: RelayedWorker
    seconds: float  # until it is undone
    after_events: int  # of the wave's replies
    after_bytes: int  # of a prefill worker's KV

    def strike(self) -> None:
        process, router_link, kv_link = self.victim.process, self.victim.router_link, self.victim.kv_link
        do, undo = {
            "kill": (process.kill, process.start),
            "terminate": (process.terminate, process.start),
            "freeze": (process.freeze, process.thaw),
            "cut router link": (router_link.cut, router_link.mend),
            "stall router link": (router_link.stall, router_link.mend),
            "cut KV link": (kv_link.cut, kv_link.mend),
            "stall KV link": (kv_link.stall, kv_link.mend),
        }[self.kind]
        do()
        time.sleep(self.seconds)
        undo()
        kv_link.mend()


@dataclass
class Tally:
    faults: Counter[str] = field(default_factory=Counter)
    lost: int = 0
    different: int = 0
    pauses: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by what the decoders met


def draw_faults(rng: random.Random, workers: list[RelayedWorker]) -> list[Fault]:
    """Two at most, since a request that loses a third worker is failed on purpose."""
    return [
        Fault(
            kind=rng.choice(FAULTS + KV_FAULTS * (victim.process.name == "prefill")),
            victim=victim,
            seconds=rng.choice([0.15, 1.4, 1.4]) * PEER_TIMEOUT,
            after_events=rng.randint(1, 150),
            after_bytes=rng.randint(0, 100_000),
        )
        for victim in rng.sample(workers, rng.randint(1, 2))
    ]


def run_wave(cluster: Cluster, bodies: dict[str, dict], faults: list[Fault]) -> dict[str, Answer]:
    """The answers that came whole, by request id."""
    answers = {name: Answer() for name in bodies}

    def strike_when_due(fault: Fault) -> None:
        def due() -> bool:
            events = sum(len(answer.arrivals) for answer in answers.values())
            ended = all(request.done() for request in requests.values())
            splitting = fault.victim.process.name == "prefill"
            return ended or (fault.victim.kv_link.held > 0 if splitting else events >= fault.after_events)

        wait_for(due, START_SECONDS)
        fault.strike()

    for fault in faults:  # a transfer is too quick to hit by chance
        fault.victim.kv_link.hold(after=fault.after_bytes)
    with ThreadPoolExecutor(len(bodies) + len(faults)) as threads:
        requests = {name: threads.submit(ask, cluster, bodies[name], answers[name], None, name) for name in bodies}
        list(threads.map(strike_when_due, faults))
    for name, request in requests.items():
        if error := request.exception():
            print(f"{name} was lost: {error!r}")
            del answers[name]
    return answers


def longest_pause(answer: Answer) -> float:
    times = [[moment for moment, index in answer.arrivals if index == choice] for choice in answer.choices]
    return max((later - earlier for moments in times for earlier, later in pairwise(moments)), default=0)


def wait_for_victims_and_a_survivor(cluster: Cluster, faults: list[Fault]) -> None:
    victims = {fault.victim.process.pid for fault in faults}
    wait_for(lambda: {worker["pid"] for worker in cluster.workers()} > victims or time.sleep(0.1), START_SECONDS)


def disturb(cluster: Cluster, workers: list[RelayedWorker], bodies: dict, expected: dict, rng: random.Random) -> Tally:
    tally, names = Tally(), list(bodies)
    for first in range(0, len(names), WAVE):
        faults = draw_faults(rng, workers)
        wait_for_victims_and_a_survivor(cluster, faults)
        answers = run_wave(cluster, {name: bodies[name] for name in names[first : first + WAVE]}, faults)
        tally.faults.update(fault.kind for fault in faults)
        tally.lost += len(names[first : first + WAVE]) - len(answers)
        resumed = re.findall(r"(request-\d+)\S*: resuming after [1-9]\d* tokens, because .* lost", cluster.router.log)
        kinds = {fault.kind for fault in faults if fault.victim.process.name == "decode"}
        for name, answer in answers.items():
            if answer != expected[name]:
                print(f"{name} differs: {bodies[name]}")
                tally.different += 1
            if name in resumed and bodies[name]["stream"]:
                tally.pauses[next(iter(kinds)) if len(kinds) == 1 else "other"].append(longest_pause(answer))
    return tally


def report(cluster: Cluster, tally: Tally, requests: int) -> None:
    failovers, moves = (cluster.metric(f"splitserve_{name}_total") for name in ("failovers", "moves"))
    broken = sum(process.log.count("the transfer from worker") for process in cluster.processes)
    if tally.lost:
        print(*re.findall(r".* (?:joined|left).*", cluster.router.log), sep="\n")
    print("faults:", ", ".join(f"{count} {kind}" for kind, count in sorted(tally.faults.items())))
    print(f"{failovers:.0f} failovers, {moves:.0f} moves, {broken} broken transfers")
    print(f"{requests} requests, {tally.lost} lost, {tally.different} different")
    everything = [pause for pauses in tally.pauses.values() for pause in pauses]
    for kind, pauses in [*sorted(tally.pauses.items()), ("all", everything)] if everything else []:
        print(f"median pause at a failover, {kind}: {statistics.median(pauses):.2f} s over {len(pauses)} streams")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="by default a tiny random Llama; the pool is 1 MiB, so it must be as small")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    bodies = {f"request-{number}": mixed_request(rng.random()) for number in range(options.requests)}
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_tiny_llama(Path(folder))
        with Cluster(model, 0, 0, 1, [*FLAGS, "--no-prefix-caching"]) as alone, ThreadPoolExecutor(4) as clients:
            expected = dict(zip(bodies, clients.map(lambda body: ask(alone, body), bodies.values()), strict=True))
        with (
            Cluster(model, 0, 0, flags=SPLIT_FLAGS, wait=False) as cluster,
            relayed_workers(cluster, "prefill", "prefill", "decode", "decode") as workers,
        ):
            tally = disturb(cluster, workers, bodies, expected, rng)
            report(cluster, tally, len(bodies))
            cluster.wait_ready()
            cluster.wait_clean(10)
            print("no block leaked")
    return 1 if tally.lost or tally.different else 0


if __name__ == "__main__":
    sys.exit(main())
