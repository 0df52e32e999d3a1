"""Times the host's share of a decode step, as on a GPU, with the model stubbed out.

It covers planning, building the batch and the draws, taking the tokens, and encoding the report for the router.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import msgspec
import torch

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import EngineConfig, LinkConfig, ModelConfig, WorkerConfig
from splitserve.engine.engine import Engine
from splitserve.engine.loading.load import load
from splitserve.engine.protocol.messages import Report, Submit
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.protocol.sockets import Sockets
from splitserve.engine.transfer.endpoint import Endpoint
from splitserve.kernels.batch import Batch
from splitserve.kernels.interface import Draws
from splitserve.kernels.reference import ReferenceBackend

CONTEXT, STEPS = 1000, 320


class Stub(ReferenceBackend):
    asynchronous = True

    def new_pool(self, layers: int, kv_heads: int, blocks: int, block_size: int, head_dim: int) -> torch.Tensor:
        return torch.empty(0)

    def run(self, forward: Callable[[Batch], torch.Tensor], batch: Batch) -> torch.Tensor:
        return torch.empty(len(batch.output_rows), 1)

    def sample(self, logits: torch.Tensor, draws: Draws) -> torch.Tensor:
        return draws.keys & 0x3FF0


def host_step_seconds(model: str, streams: int) -> float:
    settings = EngineConfig(load_format="dummy", max_num_seqs=streams, max_num_batched_tokens=4096)
    checkpoint = Checkpoint.open(ModelConfig(model=model, max_model_len=2048))
    loaded = replace(load(checkpoint, settings, Stub(torch.bfloat16)), blocks=streams * 128)
    with closing(Sockets(LinkConfig())) as sockets, closing(Endpoint.open(sockets, WorkerConfig(), 5)) as endpoint:
        engine = Engine(loaded, settings, endpoint)
        for ticket in range(streams):
            sampling = Sampling(0.8, 0.95, seed=ticket)
            engine.submit(Submit(ticket, Request("", [ticket] * (CONTEXT - STEPS // 2), 1000, sampling, stop_ids=[2])))
        while len(engine.step()) < streams:
            pass
        gc.freeze()  # as a worker does
        times = []
        for _ in range(STEPS):
            started = time.perf_counter()
            msgspec.msgpack.encode(Report(engine.step()))
            times.append(time.perf_counter() - started)
    return statistics.mean(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.set_num_threads(1)
    for count in (1, 16, 256):
        print(f"{count:4} streams: {host_step_seconds(parser.parse_args().model, count) * 1e3:.3f} ms a step")
