"""A rank after the first. It knows no requests or tokens: it runs its share of the layers, and keeps its heads' KV."""

import gc
from array import array
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from msgspec import msgpack
from torch import Tensor

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...configs.settings import EngineConfig, ModelConfig
from ...kernels.batch import Batch, BatchBuffers
from ...kernels.interface import Matrix
from ..loading.load import Loaded, load
from ..models.decoder import Decoder
from ..protocol.keys import BLOCK_SIZE
from .messages import Failed, Gather, Load, Order, Prepare, Ready, Run, Scatter
from .ranks import Group


def follow(link: Connection) -> None:
    torch.set_num_threads(1)
    order = msgpack.decode(link.recv_bytes(), type=Load)
    settings = EngineConfig.model_validate_json(order.settings)
    checkpoint = Checkpoint(ModelConfig.model_validate_json(order.model), Path(order.folder))
    group = Group(order.rank, settings.tensor_parallel_size)
    try:
        loaded = load(checkpoint, settings, ranks=group)
    except StartupError as error:
        link.send_bytes(msgpack.encode(Failed(str(error))))
        return
    link.send_bytes(msgpack.encode(Ready(loaded.blocks, loaded.plan.kv_heads, loaded.backend.arithmetic)))
    group.connect(order.meeting, loaded.backend.device, settings.reproducible)
    follower = Follower(loaded, link, msgpack.decode(link.recv_bytes(), type=Prepare))
    decoder = msgpack.Decoder(Order)
    gc.freeze()
    with torch.inference_mode():
        while True:
            follower.obey(decoder.decode(link.recv_bytes()))


class Follower:
    def __init__(self, loaded: Loaded, link: Connection, sizes: Prepare) -> None:
        assert isinstance(loaded.model, Decoder)
        self._model, self._link, plan = loaded.model, link, loaded.plan
        self._backend = backend = loaded.backend
        self._pool = backend.new_pool(plan.layers, plan.kv_heads, sizes.blocks, BLOCK_SIZE, plan.head_size)
        self._blank = Matrix(backend.pack(torch.zeros(1, loaded.model.config.hidden_size)), 1)
        self._buffers = BatchBuffers(
            sizes.rows, sizes.table_entries, BLOCK_SIZE, backend.tile_rows, backend.device, len(plan.groups)
        )
        backend.prepare(self._forward, self._buffers, sizes.rows, sizes.outputs)

    def obey(self, order: Order) -> None:
        backend = self._backend
        match order:
            case Run():
                spans = [([0] * n, at, array("i", table), out, drafts) for n, at, table, out, drafts in order.spans]
                backend.run(self._forward, self._buffers.fill(spans))
                backend.rest()  # the leader can use the cores for the head
            case Scatter(layers, blocks):
                data = torch.frombuffer(bytearray(self._link.recv_bytes()), dtype=torch.uint8)
                backend.import_pages(self._pool[slice(*layers)], torch.tensor(blocks), data, by_handle=False)
            case Gather(layers, blocks):
                (data,) = backend.export_pages(self._pool[slice(*layers)], torch.tensor(blocks), by_handle=False).wait()
                self._link.send_bytes(data.numpy().data)

    def _forward(self, batch: Batch) -> Tensor:
        """Embedding token 0 of a blank table makes room for the leader's embeddings."""
        return self._model.run_layers(self._backend.embed(batch.tokens, self._blank), self._pool, batch)
