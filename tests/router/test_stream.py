import asyncio

import pytest

from splitserve.router.errors import Overloaded, Rejected, Unavailable
from support.routing import Rig, asynchronous, read_tokens, request, until


@asynchronous
async def test_a_slow_reader_gets_one_merged_update_per_request():
    async with Rig() as rig:
        await rig.join(cached_tokens=16)
        stream = rig.router.submit([request(5, logprobs=2), request(3), request(0, prompt_logprobs=1)])
        await until(lambda: rig.metric("active_requests") == 0)
        assert not stream.done
        first, second, score = sorted(await stream.read(), key=lambda update: update.index)
        assert (first.tokens, first.finish, first.start.cached_tokens) == ([100, 101, 102, 103, 104], "length", 16)
        assert [logprob.top_ids[0] for logprob in first.logprobs] == first.tokens
        assert (second.tokens, second.logprobs) == ([100, 101, 102], None)
        assert (score.tokens, score.finish, len(score.start.prompt_logprobs)) == ([], "length", 39)
        assert stream.done and await stream.read() == []
        assert rig.metric("generated_tokens_total") == 8
        assert rig.metric("inter_token_seconds_count") == 6
        assert rig.metric("time_to_first_token_seconds_count") == 3
        assert rig.metric("cached_prompt_tokens_total") == 48


@asynchronous
async def test_nudge_and_close_wake_the_reader():
    async with Rig() as rig:
        worker = await rig.join(hold_at=0)
        stream = rig.router.submit([request(), request()])
        asyncio.get_running_loop().call_soon(stream.nudge)
        assert await stream.read() == [] and not stream.done
        asyncio.get_running_loop().call_soon(stream.close)
        assert await stream.read() == [] and stream.done
        stream.close()
        await until(lambda: len(worker.aborts) == 2)
        assert set(worker.aborts) == {submit.ticket for submit in worker.submits}
        assert rig.metric("requests_total", outcome="aborted") == 2


@asynchronous
async def test_stop_ends_one_request_and_leaves_the_other():
    async with Rig() as rig:
        worker = await rig.join(hold_at=2)
        stream = rig.router.submit([request(50), request(4)])
        await until(lambda: rig.metric("generated_tokens_total") == 4)
        stream.stop(0)
        worker.hold_at = None
        assert await read_tokens(stream) == [100, 101, 102, 103]
        await until(lambda: worker.submits[0].ticket in worker.aborts)


@asynchronous
async def test_a_rejection_aborts_the_siblings_and_stays_out_of_the_log(caplog):
    def reply(request):
        if request.max_tokens == 3:
            raise ValueError("bad grammar near SECRET")
        return range(100)

    async with Rig() as rig:
        worker = await rig.join(reply=reply, hold_at=0)
        stream = rig.router.submit([request(9), request(3)])
        with pytest.raises(Rejected, match="SECRET"):
            await stream.read()
        await until(lambda: worker.submits[0].ticket in worker.aborts)
        assert "rejected" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("limit", [dict(max_queued_requests=3), dict(max_queued_tokens=120)])
@asynchronous
async def test_the_queue_is_bounded_and_admits_all_or_nothing(limit):
    async with Rig(**limit) as rig:
        with pytest.raises(Unavailable):
            rig.router.submit([request()])
        worker = await rig.join(hold_at=0)
        rig.router.submit([request(), request()])
        with pytest.raises(Overloaded):
            rig.router.submit([request(), request()])
        last = rig.router.submit([request()])
        with pytest.raises(Overloaded):
            rig.router.submit([request()])
        last.close()
        rig.router.submit([request()])
        worker.hold_at = 1  # requests that have begun no longer count as queued
        await until(lambda: rig.metric("queued_requests") == 0)
        assert len(worker.submits) == 4
        rig.router.submit([request()] * 5)


@asynchronous
async def test_closing_the_router_fails_open_streams():
    async with Rig() as rig:
        await rig.join(hold_at=0)
        stream = rig.router.submit([request()])
    with pytest.raises(Unavailable, match="shutting down"):
        await stream.read()
