import asyncio
import random
import time
from contextlib import closing

import msgspec
import pytest

from splitserve.configs.settings import LinkConfig
from splitserve.engine.protocol.messages import Abort, Drain, Heartbeat, Output, Report, SetRole, Status, ToWorker
from splitserve.engine.protocol.sockets import Sockets
from splitserve.router.errors import Unavailable
from splitserve.router.jobs import MAX_IDLE_MOVES
from support.routing import Rig, asynchronous, read_tokens, request, until

WHOLE = list(range(100, 108))
IMPATIENT = LinkConfig(peer_timeout=1)


async def begun(rig, role="mixed"):
    """A worker, and a stream on which it has sent three tokens."""
    worker = await rig.join(role, hold_at=3)
    stream = rig.router.submit([request()])
    assert await read_tokens(stream, 3) == WHOLE[:3]
    return worker, stream


@asynchronous
async def test_a_dead_workers_request_resumes_from_its_tokens_even_on_a_prefill_worker():
    async with Rig(link=LinkConfig(peer_timeout=100)) as rig:  # a closed connection needs no timeout
        first, stream = await begun(rig, "decode")
        second = await rig.join("prefill")
        first.kill()
        updates = []
        while not stream.done:
            updates += await stream.read()
        assert [token for update in updates for token in update.tokens] == WHOLE[3:]
        assert all(update.start is None for update in updates)
        (resumed,) = second.submits
        assert (resumed.generated, resumed.source) == (WHOLE[:3], None)
        assert resumed.ticket != first.submits[0].ticket
        assert rig.metric("failovers_total") == 1


@asynchronous
async def test_a_third_death_fails_the_request_and_spares_the_fourth_worker():
    async with Rig() as rig:
        workers = [await rig.join(hold_at=0) for _ in range(4)]
        stream = rig.router.submit([request()])
        for worker in workers[:3]:
            await until(lambda worker=worker: worker.submits)
            worker.kill()
        with pytest.raises(Unavailable, match="3 workers failed"):
            await stream.read()
        assert workers[3].submits == []


@asynchronous
async def test_a_request_waits_for_a_worker_to_return():
    async with Rig() as rig:
        worker, stream = await begun(rig)
        worker.kill()
        await until(lambda: not rig.router.ready)
        await rig.join()
        assert await read_tokens(stream) == WHOLE[3:]


@asynchronous
async def test_a_request_gives_up_after_the_grace_time():
    async with Rig(failover_grace=0.2) as rig:
        worker, stream = await begun(rig)
        worker.kill()
        with pytest.raises(Unavailable, match="No worker returned"):
            await stream.read()
        assert rig.metric("active_requests") == 0


@asynchronous
async def test_a_frozen_worker_is_dropped_and_rejoins_without_repeating_tokens():
    async with Rig(link=IMPATIENT) as rig:
        worker, stream = await begun(rig)
        worker.frozen = True
        await until(lambda: not rig.router.ready)
        worker.hold_at, worker.frozen = None, False
        assert await read_tokens(stream) == WHOLE[3:]
        assert worker.submits[0].ticket in worker.aborts


@asynchronous
async def test_the_routers_own_stall_is_not_a_workers_silence():
    async with Rig(link=IMPATIENT) as rig:
        worker, stream = await begun(rig)
        worker.frozen = True  # so that nothing is waiting to be read when the router wakes
        time.sleep(1.3)
        await asyncio.sleep(0.15)
        assert rig.router.ready
        worker.hold_at, worker.frozen = None, False
        assert await read_tokens(stream) == WHOLE[3:]
        assert len(worker.submits) == 1


@pytest.mark.parametrize(
    "fault",
    [dict(position=5, tokens=[7]), dict(position=1, tokens=[7]), dict(position=3, tokens=[], finish="lost")],
    ids=["gap", "repeat", "lost"],
)
@asynchronous
async def test_moves_that_are_not_the_requests_fault_spend_no_failovers(fault):
    async with Rig() as rig:
        worker, stream = await begun(rig)
        for moves in range(1, 5):
            worker.send(Report([Output(worker.submits[-1].ticket, **fault)]))
            await until(lambda moves=moves: len(worker.submits) > moves)
        worker.hold_at = None
        assert await read_tokens(stream) == WHOLE[3:]
        assert (rig.metric("failovers_total"), rig.metric("moves_total")) == (0, 4)


@asynchronous
async def test_moves_without_progress_end():
    async with Rig() as rig:
        worker, stream = await begun(rig)
        for attempt in range(MAX_IDLE_MOVES + 1):
            await until(lambda attempt=attempt: len(worker.submits) > attempt)
            worker.send(Report([Output(worker.submits[-1].ticket, 3, [], finish="lost")]))
        with pytest.raises(Unavailable, match="without making progress"):
            await stream.read()


@asynchronous
async def test_a_stale_ticket_is_answered_with_an_abort():
    async with Rig() as rig:
        worker = await rig.join()
        worker.send(Report([Output(77, 0, [1])]))
        await until(lambda: worker.aborts == [77])


@asynchronous
async def test_a_remade_connection_resumes_the_workers_requests():
    async with Rig() as rig:
        worker, stream = await begun(rig)
        worker.reconnect()
        await until(lambda: len(worker.submits) == 2)
        worker.hold_at = None
        assert await read_tokens(stream) == WHOLE[3:]
        assert len(rig.router.workers) == 1
        await until(lambda: worker.submits[0].ticket in worker.aborts)


@asynchronous
async def test_a_workers_second_connection_disturbs_nothing():
    async with Rig() as rig:
        worker, stream = await begun(rig)
        with closing(Sockets(LinkConfig())) as sockets:
            spare = sockets.dial(rig.router.address)
            for message in (Heartbeat(worker.info, Status("mixed", False)), Report([Output(77, 0, [1])])):
                spare.send(msgspec.msgpack.encode(message))
            await until(lambda: spare.poll(0))
            assert msgspec.msgpack.decode(spare.recv(), type=ToWorker) == Abort(77)  # and no acknowledgement before it
        worker.hold_at = None
        assert await read_tokens(stream) == WHOLE[3:]
        assert len(worker.submits) == 1


@asynchronous
async def test_a_draining_worker_keeps_its_requests_until_another_can_take_them():
    async with Rig() as rig:
        first, stream = await begun(rig)
        record = rig.router.workers.named(first.id)
        await rig.router.command(record, Drain())
        assert not rig.router.ready and first.aborts == []
        await rig.join()
        assert await read_tokens(stream) == WHOLE[3:]
        assert rig.metric("failovers_total") == 0
        await rig.router.command(record, SetRole("decode"))
        assert record in rig.router.workers.generators


@asynchronous
async def test_garbage_from_a_worker_disturbs_nothing():
    async with Rig() as rig:
        worker, stream = await begun(rig)
        noise = random.Random(0)
        for frame in [b"", b"\x91" * 100_000, *(noise.randbytes(noise.randrange(200)) for _ in range(300))]:
            worker.send(frame)
        worker.hold_at = None
        assert await read_tokens(stream) == WHOLE[3:]


@pytest.mark.parametrize("seed", range(3))
@asynchronous
async def test_random_trouble_loses_and_repeats_no_token_and_leaves_nothing_behind(seed):
    chance = random.Random(seed)
    async with Rig() as rig:
        workers = [await rig.join(role, step_seconds=0.004) for role in ("prefill", "decode", "decode", "mixed")]
        lengths = [chance.randrange(150) for _ in range(60)]
        streams = [rig.router.submit([request(length)]) for length in lengths]
        readers = [asyncio.create_task(read_tokens(stream)) for stream in streams]
        left = set(chance.sample(range(60), 15))
        deaths = 0
        for index in left:
            await asyncio.sleep(0.02)
            streams[index].close()
            worker = chance.choice(workers)
            if chance.random() < 0.3 and deaths < 2:
                deaths += 1
                worker.kill()
                workers[workers.index(worker)] = await rig.join(worker.role, step_seconds=0.004)
            else:
                order = chance.choice([Drain(), SetRole("prefill"), SetRole("decode")])
                rig.router._send(rig.router.workers.named(worker.id).peer, order)
        for index, tokens in enumerate(await asyncio.gather(*readers)):
            assert tokens == list(range(100, 100 + (len(tokens) if index in left else lengths[index])))
        await until(lambda: not any(worker.live for worker in workers))
        await until(lambda: not any(worker.load for worker in rig.router.workers))
        assert (rig.metric("active_requests"), rig.metric("queued_requests")) == (0, 0)
