"""The first rank. Its engine sees one back end with one pool of every KV head, and so knows nothing of ranks."""

from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from msgspec import Struct, msgpack, structs
from torch import Tensor

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...configs.folders import runtime_folder
from ...configs.settings import EngineConfig
from ...kernels.batch import Batch, BatchBuffers
from ...kernels.interface import Backend, Download, as_pages
from ..cache.groups import Recurrent
from ..loading.backends import choose_device
from ..loading.load import Loaded, load
from ..models.families import identify
from .messages import Failed, Gather, Load, Prepare, Ready, Run, Scatter
from .processes import Followers
from .ranks import Group
from .shards import divide


def load_ranks(checkpoint: Checkpoint, settings: EngineConfig, followers: Followers) -> Loaded:
    """The whole model, on as many ranks as the settings ask for."""
    if (size := settings.tensor_parallel_size) == 1:
        return load(checkpoint, settings)
    _check(checkpoint, settings)
    meeting = followers.enter_context(TemporaryDirectory(prefix="ranks-", dir=runtime_folder())) + "/meeting"
    model, folder = checkpoint.settings.model_dump_json(), str(checkpoint.folder)
    for rank in range(1, size):
        followers.start().send_bytes(msgpack.encode(Load(rank, model, folder, settings.model_dump_json(), meeting)))
    group = Group(0, size)
    own = load(checkpoint, settings, ranks=group)
    ranks = [Ready(own.blocks, own.plan.kv_heads, own.backend.arithmetic)]
    ranks += [_await_ready(rank, link) for rank, link in enumerate(followers.links, 1)]
    followers.watch()
    group.connect(meeting, own.backend.device, settings.reproducible)
    backend = cast(Backend, Leader(own.backend, followers.links, ranks))
    plan = replace(own.plan, kv_heads=sum(rank.kv_heads for rank in ranks))
    layout = own.layout
    if any(isinstance(kind, Recurrent) for kind in plan.kinds):  # each rank spreads its state over its heads' pages
        layout = structs.replace(layout, kv_format=f"{layout.kv_format} with state for --tensor-parallel-size {size}")
    return replace(own, backend=backend, plan=plan, blocks=min(rank.blocks for rank in ranks), layout=layout)


def _check(checkpoint: Checkpoint, settings: EngineConfig) -> None:
    """Raises before any process is started."""
    divide(identify(checkpoint)[1], settings.tensor_parallel_size)
    if choose_device(settings).type == "cuda" and settings.draft_model and not settings.kv_cache_memory:
        raise StartupError("on GPUs, --draft-model with --tensor-parallel-size needs --kv-cache-memory")


def _await_ready(rank: int, link: Connection) -> Ready:
    try:
        answer = msgpack.decode(link.recv_bytes(), type=Ready | Failed)
    except (EOFError, ConnectionError):
        raise StartupError(f"rank {rank} died while it loaded its shard") from None
    if isinstance(answer, Failed):
        raise StartupError(f"rank {rank}: {answer.reason}")
    return answer


class Leader:
    """A `Backend` that has the followers repeat whatever touches the pool, and leaves the rest to the local one.

    Pages come and go with all their heads in order, as one rank would have them, so other workers may be of any size.
    """

    neighbourhood = None  # a handle could name only one rank's pages
    crowded = False  # the local back end would take the other ranks for another worker

    def __init__(self, local: Backend, links: list[Connection], ranks: list[Ready]) -> None:
        self.local, self._links = local, links
        self.arithmetic = f"{' + '.join(dict.fromkeys(rank.arithmetic for rank in ranks))} in {len(ranks)} ranks"
        self._heads = [rank.kv_heads for rank in ranks]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def new_pool(self, layers: int, kv_heads: int, blocks: int, block_size: int, head_dim: int) -> Tensor:
        self._pool = self.local.new_pool(layers, self._heads[0], blocks, block_size, head_dim)
        return self._pool

    def prepare(self, forward: Callable[[Batch], Tensor], buffers: BatchBuffers, rows: int, outputs: int) -> None:
        self._buffers = buffers
        self._tell(Prepare(self._pool.shape[2], buffers.max_blocks, rows, outputs))
        self.local.prepare(forward, buffers, rows, outputs)

    def run(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        spans = self._buffers.spans
        self._tell(Run([(len(tokens), at, table.tobytes(), out, drafts) for tokens, at, table, out, drafts in spans]))
        return self.local.run(forward, batch)

    def gather(self, pool: Tensor, blocks: Tensor) -> Tensor:
        self._tell(Gather(self._bounds(pool), blocks.tolist()))
        parts = [self.local.gather(pool, blocks)]
        for link, heads in zip(self._links, self._heads[1:], strict=True):
            data = torch.frombuffer(bytearray(link.recv_bytes()), dtype=torch.uint8)
            parts.append(as_pages(data, _with_heads(pool, heads), blocks))
        return torch.cat(parts, 1)

    def scatter(self, pool: Tensor, blocks: Tensor, pages: Tensor) -> None:
        self._tell(Scatter(self._bounds(pool), blocks.tolist()))
        own, *others = pages.split(self._heads, 1)
        for link, part in zip(self._links, others, strict=True):
            link.send_bytes(part.view(torch.uint8).flatten().contiguous().numpy().data)
        self.local.scatter(pool, blocks, own)

    def export_pages(self, layers: Tensor, blocks: Tensor, by_handle: bool) -> Download:
        return Download([self.gather(layers, blocks).view(torch.uint8).flatten()])

    def import_pages(self, layers: Tensor, blocks: Tensor, data: Tensor, by_handle: bool) -> None:
        self.scatter(layers, blocks, as_pages(data, _with_heads(layers, sum(self._heads)), blocks))

    def _bounds(self, layers: Tensor) -> tuple[int, int]:
        """Which of the pool's layers a slice of it has."""
        first = (layers.data_ptr() - self._pool.data_ptr()) // self._pool[0].nbytes
        return first, first + len(layers)

    def _tell(self, order: Struct) -> None:
        encoded = msgpack.encode(order)
        for link in self._links:
            link.send_bytes(encoded)


def _with_heads(layers: Tensor, heads: int) -> Tensor:
    """Only its shape and dtype mean anything."""
    return layers[:, :1].expand(-1, heads, *layers.shape[2:])
