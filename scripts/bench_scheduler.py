"""Times scheduling and cache bookkeeping alone, to show that a step costs in proportion to its batch.

Each sequence has a fresh 200-token prompt and 100 tokens of reply, and is replaced when it ends. The pool starts
full of cached blocks, so every allocation evicts.
"""

import random
import statistics
import time

from splitserve.engine.cache.cache import Cache
from splitserve.engine.cache.groups import Attention, Group
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence

PROMPT, REPLY, STEPS = 200, 100, 400


class Sampled(Sequence):
    @property
    def logits_from(self) -> int:
        return len(self.tokens) - 1


def step_seconds(running: int, queued: int, blocks: int) -> float:
    rng, cache = random.Random(0), Cache((Group(Attention()),), blocks)
    for _ in range(blocks):
        cache.pool.release(cache.pool.publish(cache.pool.allocate(), rng.randbytes(32)))
    scheduler = Scheduler(cache, max_sequences=running, max_tokens=4 * running)
    times = []
    for _ in range(2 * STEPS):
        lacking = running + queued - len(scheduler.running) - len(scheduler.waiting)
        arrivals = [Sampled(rng.choices(range(50_000), k=PROMPT), b"") for _ in range(lacking)]
        started = time.perf_counter()
        for sequence in arrivals:
            scheduler.add(sequence)
        scheduler.admit()
        scheduler.commit(chunks := scheduler.plan())
        for chunk in chunks:
            if chunk.end == PROMPT + REPLY:
                scheduler.remove(chunk.sequence)
            elif chunk.outputs:
                chunk.sequence.tokens.append(0)
                chunk.sequence.streaming = True
        times.append(time.perf_counter() - started)
    return statistics.mean(times[STEPS:])


def main() -> None:
    print("running  queued   blocks  us/step  us/sequence")
    for running, queued, blocks in [(100, 0, 2_500), (100, 0, 100_000), (100, 900, 100_000), (1000, 0, 100_000)]:
        micros = step_seconds(running, queued, blocks) * 1e6
        print(f"{running:7} {queued:7} {blocks:8} {micros:8.0f} {micros / running:12.2f}")


if __name__ == "__main__":
    main()
