"""What ranks exchange in a forward pass: the only part of tensor parallelism that a model sees."""

import os
from typing import Any

import torch
from torch import Tensor, distributed

from ...kernels.interface import Backend

# NCCL would otherwise listen on the host's first network, though all ranks are on this host.
NCCL_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}


class Ranks:
    """A model that is not divided. Each operation may overwrite what it is given."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, ops: Backend, x: Tensor) -> Tensor:
        """The leader's `x`."""
        return x

    def once(self, ops: Backend, x: Tensor) -> Tensor:
        """`x` on the leader and zeros elsewhere, so that `total` counts it once."""
        return x

    def total(self, ops: Backend, x: Tensor) -> Tensor:
        """The sum of every rank's `x`."""
        return x


ALONE = Ranks()


class Group(Ranks):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def connect(self, meeting: str, device: torch.device, reproducible: bool) -> None:
        """Waits for the other ranks, which meet through a file at the path `meeting`."""
        c10d: Any = distributed  # its stubs leave out most of what a group can do
        store = c10d.FileStore(meeting, self.size)
        self._in_order = reproducible or device.type == "cpu"
        if device.type == "cuda":
            os.environ.update(NCCL_LOOPBACK)
            self._group = c10d.ProcessGroupNCCL(store, self.rank, self.size, c10d.ProcessGroupNCCL.Options())
        else:
            options = c10d.ProcessGroupGloo._Options()
            options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            self._group = c10d.ProcessGroupGloo(store, self.rank, self.size, options)

    def share(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.modify(x, self._broadcast)

    def once(self, ops: Backend, x: Tensor) -> Tensor:
        return x if self.leads else ops.modify(x, Tensor.zero_)

    def total(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.modify(x, self._sum)

    def _broadcast(self, x: Tensor) -> None:
        self._group.broadcast([x]).wait()

    def _sum(self, x: Tensor) -> None:
        """An all-reduce orders an element's terms by its place in the batch, so equal bits need a sum of our own."""
        if not x.numel():
            return
        if not self._in_order:
            self._group.allreduce([x]).wait()
            return
        terms = list(x.new_empty(self.size, *x.shape))
        self._group.allgather([terms], [x]).wait()
        total = terms[0].float()
        for term in terms[1:]:
            total += term
        x.copy_(total)
