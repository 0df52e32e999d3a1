"""Runs each kind of step once before a worker says that it is ready, so that no request pays for a first call."""

from .engine import Engine
from .generation import Generation
from .protocol.messages import Submit
from .protocol.request import Request, Sampling
from .scheduler import Chunk


def warm_up(engine: Engine) -> None:
    """Goes around the scheduler, so it leaves nothing in the cache, the counters or the step times."""
    cache, runner = engine.scheduler.cache, engine.runner
    if engine.encoder:
        engine.encoder.warm_up()
    length = min(2, engine.scheduler.max_tokens)
    plain = Request("warm-up", [0] * length, max_tokens=2)
    ruled = Request("warm-up", [0], 2, Sampling(top_p=0.9, presence_penalty=1, logit_bias={0: 1}), 2, [0], logprobs=1)
    for request, outputs in [(plain, 0), (plain, 1), (ruled, 1)]:
        generation = Generation(Submit(0, request))
        cache.open(generation)
        engine.scheduler.grow(generation, length)
        chunks = [Chunk(generation, 0, len(request.prompt), outputs)]
        runner.draw(chunks, runner.run(chunks))
        runner.collect()
        blocks = generation.tables[0].held
        engine.pages.write(range(1), blocks, engine.pages.read(range(1), blocks).wait()[0])
        cache.release(generation)
