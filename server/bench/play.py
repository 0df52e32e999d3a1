"""Plays one plan against one server."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from .client import Ask, Message, Reply, Server, Transcript
from .errors import BenchError
from .workloads import Conversation, Plan

# A stream counts as running after this many chunks, so that the streams' own prefill is not measured.
CHUNKS_TO_SETTLE = 4


@dataclass(frozen=True)
class Recording:
    replies: list[Reply]
    streams: list[list[float]]  # each background stream's arrivals


async def play(server: Server, plan: Plan) -> Recording:
    if plan.streams:
        return await play_over_streams(server, plan)
    async with first_failure() as group:
        users = [group.create_task(converse(server, conversation)) for conversation in plan.conversations]
    return Recording([reply for user in users for reply in user.result()], [])


async def play_over_streams(server: Server, plan: Plan) -> Recording:
    """Starts the streams, holds the conversations one after another, and hangs up on the streams."""
    running, over = asyncio.Semaphore(0), asyncio.Event()
    async with first_failure() as group:
        streams = [group.create_task(listen(server, stream, running, over)) for stream in plan.streams]
        for _ in streams:
            await running.acquire()
        replies = [reply for conversation in plan.conversations for reply in await converse(server, conversation)]
        over.set()
    return Recording(replies, [stream.result() for stream in streams])


async def converse(server: Server, conversation: Conversation) -> list[Reply]:
    await asyncio.sleep(conversation.at)
    replies: list[Reply] = []
    for _ in conversation.questions:
        replies.append(await server.complete(next_ask(conversation, replies)))
    return replies


async def listen(server: Server, stream: Conversation, running: asyncio.Semaphore, over: asyncio.Event) -> list[float]:
    """Reads until the first token after `over`, so that a stall which lasts to the end is seen whole."""
    transcript = Transcript()
    async with aclosing(server.stream(next_ask(stream, []))) as chunks:
        async for chunk in chunks:
            before = len(transcript.arrivals)
            transcript.add(chunk, time.perf_counter())
            if before < CHUNKS_TO_SETTLE <= len(transcript.arrivals):
                running.release()
            if over.is_set() and len(transcript.arrivals) > before:
                return transcript.arrivals
    raise BenchError(
        f"a stream of at most {stream.output_tokens} tokens ended before the long prompts did; raise --output-tokens"
    )


def next_ask(conversation: Conversation, replies: list[Reply]) -> Ask:
    messages = [Message("system", conversation.system)]
    for question, reply in zip(conversation.questions, replies, strict=False):
        messages += [Message("user", question), Message("assistant", reply.text)]
    messages.append(Message("user", conversation.questions[len(replies)]))
    return Ask(tuple(messages), conversation.output_tokens, conversation.temperature)


@asynccontextmanager
async def first_failure() -> AsyncGenerator[asyncio.TaskGroup]:
    """A task group that raises its first BenchError bare."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except* BenchError as failures:
        raise failures.exceptions[0] from None
