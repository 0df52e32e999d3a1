"""Every call that only CUDA has: streams, events, pinned memory, graphs and memory shared between processes.

`Driver` itself does each at once on the host, for Triton's interpreter, so the code above it is the same on both.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Side = Literal["outgoing", "incoming"]
TIMED_CALLS, TIMED_REPLAYS = 8, 5


class Card(NamedTuple):
    name: str
    processors: int
    generation: int  # the major compute capability
    memory: int
    most_splits: int = 32  # programs that may divide one sequence's keys
    split_keys: int = 1024  # the length of a split, where it must not depend on the batch
    graph_rows: int = 512  # a larger step keeps the GPU busy for longer than Python takes to launch it


class Shared(NamedTuple):
    """Device memory, as another process opens it."""

    handle: bytes
    size: int
    offset: int


class Event:
    """A point in a stream's work. This one has always been reached."""

    def wait(self) -> None:
        """Holds back the current stream's later work, and not the host."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Holds back the host."""


class Driver:
    device = torch.device("cpu")
    # So small that tiny batches fall on both sides of every threshold.
    card = Card("interpreter", 2, 9, memory=1 << 27, most_splits=4, split_keys=128, graph_rows=4)
    host: str | None = None  # equal where processes can share device memory

    def mark(self) -> Event | torch.cuda.Event:
        """The end of the current stream's work so far."""
        return Event()

    def on(self, side: Side) -> AbstractContextManager[object]:
        """Makes a side stream current."""
        return nullcontext()

    def adopt(self, tensor: Tensor) -> None:
        """Keeps the memory of a tensor from another stream until the current one has finished with it."""

    def send(self, target: Tensor, source: Tensor) -> None:
        """Queues a copy from the host. The caller may change `source` at once."""
        target.copy_(source)

    def fetch(self, source: Tensor) -> Tensor:
        """A host tensor, which is filled when the current stream gets there."""
        return source.clone()

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """What repeats `work`'s launches, with the same arguments and addresses. `work` must have run before."""
        return work

    def seconds(self, work: Callable[[], object]) -> float:
        """For comparing alternatives: the device's time for `work` on cold data, plus a constant."""
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def share(self, memory: Tensor) -> Shared:
        """`memory` is a whole uint8 allocation. Raises RuntimeError if it cannot be shared."""
        raise RuntimeError("only a GPU's memory can be shared")

    def open(self, shared: Shared) -> Tensor:
        """Raises RuntimeError if the memory is out of reach."""
        raise RuntimeError("only a GPU's memory can be shared")


class CudaDriver(Driver):
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)  # Triton launches on the current device, wherever its arguments are
        facts = torch.cuda.get_device_properties(device)
        self.device, self.card = device, Card(facts.name, facts.multi_processor_count, facts.major, facts.total_memory)
        self.host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # A high priority lets copies start between the blocks of a long product.
        self._streams = {side: torch.cuda.Stream(priority=-1) for side in ("outgoing", "incoming")}
        # cuBLAS keeps a workspace for each stream, so lasting graphs share none with those that are timed and dropped.
        self._graph_memory, self._graph_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._cache_bytes = facts.L2_cache_size

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        event.record()
        return event

    def on(self, side: Side) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._streams[side])

    def adopt(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream())

    def send(self, target: Tensor, source: Tensor) -> None:
        # torch keeps a pinned buffer from reuse until the copy from it is done.
        pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        target.copy_(pinned.copy_(source), non_blocking=True)

    def fetch(self, source: Tensor) -> Tensor:
        return torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source, non_blocking=True)

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Graphs share their scratch memory, so none may leave a result there."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory, self._graph_stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def seconds(self, work: Callable[[], object]) -> float:
        """Timed in a graph, where Python's launches cost nothing. The constant is that of emptying the L2 cache."""
        ballast = torch.zeros(self._cache_bytes // 2, device=self.device)
        work()
        ballast.sum()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(TIMED_CALLS):
                ballast.sum()
                work()
        times = []
        for _ in range(TIMED_REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return min(times) / 1000 / TIMED_CALLS

    def share(self, memory: Tensor) -> Shared:
        _, handle, size, offset, counter, counter_offset, _, _ = memory.untyped_storage()._share_cuda_()
        # torch expects one reader, and counts it. This memory has many, and lives as long as the process.
        torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)
        return Shared(handle, size, offset)

    def open(self, shared: Shared) -> Tensor:
        # The counter's name is that of no file, which torch tolerates. The last two arguments ask for no event.
        storage = torch.UntypedStorage._new_shared_cuda(self.device.index, *shared, b"/splitserve-none", 0, b"", False)
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
