"""`LLM`: a model to call from Python."""

import asyncio
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import msgspec
import uvloop

from ...configs.commands import OFFLINE
from ...configs.errors import StartupError
from ...configs.sources import Sources, suggestion
from .local import LocalServer, local_server, progress_bar
from .results import ChatCompletion, Completion, Message

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any] | Message]
Result = TypeVar("Result")


class LLM:
    """Starts the model's workers, which stop at `close`, when it is no longer referred to, or with the program.

    `settings` are flags of `splitserve up`, such as `max_model_len=4096`, and `config` is a YAML file of them.
    """

    def __init__(self, model: str | Path, *, config: str | Path | None = None, **settings: Any) -> None:
        known = [name for section in OFFLINE for name in section.model_fields]
        if unknown := [name for name in settings if name not in known]:
            raise StartupError(f"LLM has no setting {unknown[0]}{suggestion(unknown[0], known)}")
        sources = Sources({"model": str(model), **settings}, os.environ, Path(config) if config else None)
        for section in OFFLINE:  # every mistake shows before anything loads
            sources.build(section)
        self._host = Host(sources.with_defaults(log_level="warning"))
        self._finalizer = weakref.finalize(self, self._host.stop)
        try:
            self._server = self._host.server.result()
        except BaseException:
            self.close()
            raise

    @overload
    def generate(self, prompts: Prompt, **fields: Any) -> Completion: ...  # pyright: ignore[reportOverlappingOverload]
    @overload
    def generate(self, prompts: Sequence[Prompt], **fields: Any) -> list[Completion]: ...
    def generate(self, prompts: Prompt | Sequence[Prompt], **fields: Any) -> Completion | list[Completion]:
        """Continues a text or token ids, or each of a list of them. `fields` are those of /v1/completions."""
        if isinstance(prompts, Mapping):
            raise TypeError("generate takes a text, token ids, or a list of either, and not a mapping")
        one = isinstance(prompts, str) or isinstance(next(iter(prompts), None), Integral)
        results = self._ask("/v1/completions", "prompt", [prompts] if one else prompts, fields, Completion)
        return results[0] if one else results

    @overload
    def chat(self, messages: Conversation, **fields: Any) -> ChatCompletion: ...
    @overload
    def chat(self, messages: Sequence[Conversation], **fields: Any) -> list[ChatCompletion]: ...
    def chat(
        self, messages: Conversation | Sequence[Conversation], **fields: Any
    ) -> ChatCompletion | list[ChatCompletion]:
        """Answers a list of messages, or each of a list of such lists. `fields` are those of /v1/chat/completions."""
        one = isinstance(next(iter(messages), []), str | Mapping | Message)
        results = self._ask("/v1/chat/completions", "messages", [messages] if one else messages, fields, ChatCompletion)
        return results[0] if one else results

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(
        self, path: str, key: str, inputs: Sequence[Any], fields: dict[str, Any], kind: type[Result]
    ) -> list[Result]:
        if not self._finalizer.alive:
            raise RuntimeError("This LLM is closed")
        results: list[Result] = []

        async def ask(numbered: tuple[int, Any]) -> Result:
            index, given = numbered
            answer = await self._server.post(path, msgspec.json.encode(dict(**fields, **{key: given}), enc_hook=_plain))
            if answer.error:
                answer.error.add_note(f"This is about input {index}, counting from 0.")
                raise answer.error
            advance()
            return msgspec.json.decode(answer.body, type=kind)

        with progress_bar(len(inputs)) as advance:
            work = self._server.map(ask, enumerate(inputs), results.append)
            running = asyncio.run_coroutine_threadsafe(work, self._host.loop)
            try:
                running.result()
            finally:
                running.cancel()  # after Ctrl-C, the workers drop what is left
        return results


class Host:
    """A thread for the server's event loop, which is then no concern of the caller's, and runs between calls too."""

    def __init__(self, sources: Sources) -> None:
        self.server: Future[LocalServer] = Future()
        self.loop = uvloop.new_event_loop()
        self._serving = self.loop.create_task(self._serve(sources))
        self._thread = threading.Thread(target=self._run, name="splitserve", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with suppress(RuntimeError):  # a start that failed has closed the loop
            self.loop.call_soon_threadsafe(self._serving.cancel)
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any thread
            self._thread.join()

    def _run(self) -> None:
        with closing(self.loop):
            self.loop.run_until_complete(asyncio.wait([self._serving]))
            while calls := asyncio.all_tasks(self.loop):  # or other threads would wait for these for ever
                for call in calls:
                    call.cancel()
                self.loop.run_until_complete(asyncio.wait(calls))

    async def _serve(self, sources: Sources) -> None:
        try:
            async with local_server(sources) as server:
                self.server.set_result(server)
                await asyncio.Event().wait()
        except Exception as error:
            self.server.set_exception(error)


def _plain(value: Any) -> Any:
    """Arrays and their scalars, from NumPy and its like."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"A value of type {type(value).__name__} cannot be part of a request")
    return value.tolist()
