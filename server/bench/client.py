"""One streamed chat completion, timed chunk by chunk."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx
import msgspec
from msgspec import Struct

from .errors import BenchError
from .transport import LeanTransport

TOP_P = 0.95


class Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str


class Ask(Struct, frozen=True):
    messages: tuple[Message, ...]
    max_tokens: int
    temperature: float


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    delta: Delta = msgspec.field(default_factory=Delta)
    finish_reason: str | None = None


class Chunk(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Any = None


class ModelCard(Struct):
    id: str


class ModelList(Struct):
    data: list[ModelCard]


decode_chunk = msgspec.json.Decoder(Chunk).decode


@dataclass(frozen=True)
class Reply:
    """A whole reply. Times are seconds of `time.perf_counter`."""

    sent: float
    arrivals: list[float]
    text: str
    usage: Usage


@dataclass
class Transcript:
    """What a stream has delivered so far."""

    arrivals: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    usage: Usage | None = None

    def add(self, chunk: Chunk, now: float) -> None:
        if chunk.error is not None:
            raise BenchError(f"the stream reported an error: {chunk.error!r:.300}")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices:
            text = choice.delta.content or choice.delta.reasoning or choice.delta.reasoning_content or ""
            # Before any text, an empty chunk only announces the role. After it, one stands for a token
            # that prints nothing, such as the end-of-turn token that ignore_eos runs past.
            if text or (self.arrivals and choice.finish_reason is None):
                self.arrivals.append(now)
                self.pieces.append(text)


@dataclass(frozen=True)
class Server:
    name: str
    model: str
    http: httpx.AsyncClient

    async def complete(self, ask: Ask) -> Reply:
        transcript, sent = Transcript(), time.perf_counter()
        async with aclosing(self.stream(ask)) as chunks:
            async for chunk in chunks:
                transcript.add(chunk, time.perf_counter())
        if transcript.usage is None:
            raise BenchError("the stream ended without usage")
        if transcript.usage.completion_tokens != ask.max_tokens:
            raise BenchError(
                f"asked for {ask.max_tokens} tokens with ignore_eos and got {transcript.usage.completion_tokens}"
            )
        # If no token printed anything, only the stream's end shows that they had arrived.
        arrivals = transcript.arrivals or [time.perf_counter()]
        return Reply(sent, arrivals, "".join(transcript.pieces), transcript.usage)

    async def stream(self, ask: Ask) -> AsyncGenerator[Chunk]:
        """Closing the generator closes the connection, which tells the server to stop."""
        body = msgspec.to_builtins(ask) | {
            "model": self.model,
            "top_p": TOP_P,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with exchange(self.http, "POST", "chat/completions", body) as response:
            partial = b""
            # httpx's own line reader also splits at U+2028 and U+0085, which JSON strings may hold.
            async for received in response.aiter_raw():
                *lines, partial = (partial + received).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                        yield decode_chunk(payload)


@asynccontextmanager
async def exchange(http: httpx.AsyncClient, method: str, path: str, body: Any = None) -> AsyncGenerator[httpx.Response]:
    """Yields a 200 response, and turns every failure to get or decode it into a BenchError."""
    try:
        async with http.stream(method, path, json=body) as response:
            if response.status_code != httpx.codes.OK:
                await response.aread()
                raise BenchError(f"{response.url} answered {response.status_code}: {response.text!r:.300}")
            yield response
    except httpx.TimeoutException as error:
        raise BenchError(f"{http.base_url}{path} was silent for {http.timeout.read:g} s (--timeout)") from error
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        raise BenchError(f"{http.base_url}{path} failed: {type(error).__name__}: {error}") from error


def open_client(url: httpx.URL, api_key: str | None, timeout: float) -> httpx.AsyncClient:
    headers = {"Accept-Encoding": "identity", "Connection": "close"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=timeout, transport=LeanTransport(timeout))


async def first_model(http: httpx.AsyncClient) -> str:
    async with exchange(http, "GET", "models") as response:
        models = msgspec.json.decode(await response.aread(), type=ModelList).data
    if not models:
        raise BenchError(f"{http.base_url}models lists no model; name one with --model")
    return models[0].id
