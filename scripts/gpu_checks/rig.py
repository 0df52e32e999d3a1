"""Shapes, engines and clocks for the checks. Run as a module, it is a prefill worker in a process of its own."""

import gc
import itertools
import random
import statistics
import sys
import tempfile
import time
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

import msgspec
import torch
import zmq
from msgspec import Struct
from tokenizers import Tokenizer, decoders, models

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import EngineConfig, LinkConfig, ModelConfig, WorkerConfig
from splitserve.engine.engine import Engine
from splitserve.engine.loading.backends import choose_device
from splitserve.engine.loading.load import Loaded, load
from splitserve.engine.protocol.keys import BLOCK_SIZE, blocks_for
from splitserve.engine.protocol.messages import Logprob, Source, Submit
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.protocol.sockets import Sockets
from splitserve.engine.transfer.endpoint import Endpoint
from splitserve.engine.warm_up import warm_up
from splitserve.kernels.batch import Span
from splitserve.kernels.gpu.backend import GpuBackend
from splitserve.kernels.gpu.driver import CudaDriver, Driver

PATIENCE_SECONDS = 120


class Row(Struct, frozen=True):
    name: str
    value: float | None  # None if the part broke
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    part: str = ""

    @property
    def met(self) -> bool:
        value = self.value
        return value is not None and (self.at_least or 0) <= value and (self.at_most is None or value <= self.at_most)

    @property
    def failed(self) -> bool:
        return self.value is None or (self.part != "speed" and not self.met)

    @property
    def verdict(self) -> tuple[str, str]:
        bounds = [
            f"{sign} {bound:.4g}" for sign, bound in [(">=", self.at_least), ("<=", self.at_most)] if bound is not None
        ]
        return " ".join(bounds), "FAILED" if self.failed else "" if not bounds else "met" if self.met else "missed"


class Model(Struct, frozen=True):
    """Fields of a Llama's config.json."""

    name: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 128256
    tie_word_embeddings: bool = False
    max_position_embeddings: int = 8192

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_size
        return self.num_hidden_layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def token_bytes(self) -> int:
        return 4 * self.num_hidden_layers * self.num_key_value_heads * self.head_size


class Setup(Struct, frozen=True):
    model: Model
    pool_tokens: int
    reproducible: bool = False
    quantization: str | None = None


class Reply(Struct):
    submitted: float
    tokens: list[int] = []
    logprobs: list[Logprob] = []
    times: list[float] = []
    finished: bool = False


class Rig:
    def __init__(self, device: str) -> None:
        self.on_gpu = device == "cuda"
        self.device = choose_device(EngineConfig.model_validate({"device": device}))
        self.driver = CudaDriver(self.device) if self.on_gpu else Driver()
        if self.on_gpu:
            self.small = Model("Llama-3.2-1B", 2048, 8192, 16, 32, 8, tie_word_embeddings=True)
            self.large = Model("Llama-3.1-8B", 4096, 14336, 32, 32, 8)
            self.dtype, self.streams, self.context, self.prompt, self.steps = torch.bfloat16, 256, 1000, 4096, 128
        else:  # the interpreter's bfloat16 products are wrong
            warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # about padding and infinities
            self.small = self.large = Model("tiny", 16, 32, 1, 1, 1, vocab_size=32)
            self.dtype, self.streams, self.context, self.prompt, self.steps = torch.float16, 2, 4, 17, 2
            self.driver.card = self.driver.card._replace(graph_rows=3, most_splits=2)
        self.card, self._folder = self.driver.card, tempfile.TemporaryDirectory()
        # Prompts are ids, but a worker's warm-up compiles a grammar.
        tokenizer = Tokenizer(models.BPE({"a": 0}, []))
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.save(f"{self._folder.name}/tokenizer.json")

    def backend(self, reproducible: bool = False, kv_dtype: torch.dtype | None = None) -> GpuBackend:
        # A driver's graph memory cannot be used again once its graphs are gone.
        driver = CudaDriver(self.device) if self.on_gpu else self.driver
        return GpuBackend(self.dtype, driver, kv_dtype, reproducible)

    def settings(self, setup: Setup) -> EngineConfig:
        values = dict(load_format="dummy", disaggregate="always", prefix_caching=False, max_num_seqs=self.streams)
        values |= dict(quantization=setup.quantization)
        memory = max(setup.pool_tokens, 2 * self.prompt + BLOCK_SIZE) * setup.model.token_bytes
        return EngineConfig.model_validate(values | dict(max_num_batched_tokens=self.prompt, kv_cache_memory=memory))

    def load(self, setup: Setup) -> Loaded:
        gc.collect()
        torch.cuda.empty_cache()
        config = msgspec.structs.asdict(setup.model) | {"architectures": ["LlamaForCausalLM"]}
        Path(self._folder.name, "config.json").write_bytes(msgspec.json.encode(config))
        checkpoint = Checkpoint.open(ModelConfig(model=self._folder.name, max_model_len=2 * self.prompt))
        return load(checkpoint, self.settings(setup), self.backend(setup.reproducible))

    @contextmanager
    def engine(self, setup: Setup) -> Iterator["Client"]:
        with ExitStack() as stack:
            sockets = stack.enter_context(closing(Sockets(LinkConfig())))
            endpoint = stack.enter_context(closing(Endpoint.open(sockets, WorkerConfig(), PATIENCE_SECONDS)))
            engine = stack.enter_context(closing(Engine(self.load(setup), self.settings(setup), endpoint)))
            stack.enter_context(torch.inference_mode())
            warm_up(engine)
            client = Client(engine, setup.model.vocab_size)
            stack.callback(delattr, client, "engine")  # frees the weights, though the caller's variable lives on
            yield client

    @contextmanager
    def prefill_worker(self, setup: Setup) -> Iterator[Callable[[], Source]]:
        """Starts it, and gives a function that waits until it is ready."""
        command = [sys.executable, "-m", "gpu_checks.rig", self.device.type, msgspec.json.encode(setup)]
        with Popen(command, cwd=Path(__file__).parents[1], stdin=PIPE, stdout=PIPE) as process:
            announcements = process.stdout
            assert announcements is not None
            yield lambda: msgspec.json.decode(announcements.readline(), type=Source)

    def seconds(self, work: Callable[[], object]) -> float:
        """The median of a few timings, each long enough to hide the time of a launch."""
        calls, times = 10 if self.on_gpu else 1, []
        work()
        for _ in range(5 if self.on_gpu else 1):
            self.driver.mark().synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                work()
            self.driver.mark().synchronize()
            times.append((time.perf_counter() - started) / calls)
        return statistics.median(times)


class Client:
    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self.engine, self._vocabulary = engine, vocabulary
        self._replies: list[Reply] = []

    def submit(self, length: int, tokens: int, source: Source | None = None, logprobs: int | None = None) -> Reply:
        prompt = random.Random(length).choices(range(self._vocabulary), k=length)
        request = Request("check", prompt, tokens, Sampling(0.8, 0.95, seed=length), logprobs=logprobs)
        self._replies.append(Reply(time.perf_counter()))
        self.engine.submit(Submit(len(self._replies) - 1, request, [], source))
        return self._replies[-1]

    def step(self) -> None:
        for output in self.engine.step():
            if output.error:
                raise RuntimeError(output.error)
            reply = self._replies[output.ticket]
            reply.tokens += output.tokens
            reply.logprobs += output.logprobs or []
            reply.times += [time.perf_counter()] * len(output.tokens)
            reply.finished = output.finish is not None

    def until(self, done: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not done():
            if time.monotonic() > deadline:
                raise TimeoutError("the engine did not finish")
            self.step()

    def finish(self, *replies: Reply) -> Sequence[Reply]:
        self.until(lambda: all(reply.finished for reply in replies))
        return replies

    def abort_all(self) -> None:
        for ticket in range(len(self._replies)):
            self.engine.abort(ticket)
        self.step()


def spans_over(extents: Sequence[tuple[int, int]], vocabulary: int = 1) -> tuple[list[Span], int]:
    """A span for each (start, rows), over shuffled blocks, and how many blocks they take."""
    choose, needs = random.Random(0), [blocks_for(start + rows) for start, rows in extents]
    free = iter(choose.sample(range(sum(needs)), sum(needs)))
    return [
        Span(choose.choices(range(vocabulary), k=rows), start, array("i", itertools.islice(free, need)), 1)
        for (start, rows), need in zip(extents, needs, strict=True)
    ], sum(needs)


def serve_prefill(device: str, setup: str) -> None:
    """Until its input closes."""
    with Rig(device).engine(msgspec.json.decode(setup, type=Setup)) as client:
        engine, leaving = client.engine, sys.stdin.fileno()
        print(msgspec.json.encode(Source(engine.info.id, engine.info.kv_address)).decode(), flush=True)
        while True:
            steps = engine.steps
            engine.step()
            # ZMQ reports a closed pipe as an error, and not as readable.
            if zmq.select(engine.sockets, [], [leaving], 0.001 if engine.steps == steps else 0)[2]:
                return


if __name__ == "__main__":
    serve_prefill(*sys.argv[1:])
