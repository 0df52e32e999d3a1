"""Copies to, from and between GPUs, ordered against forward passes without making the host wait for one.

Only the main stream writes the pool, so writes never overtake each other. The outgoing stream reads it: each gather
waits for the last write to its layers, and the main stream's next write waits for the gathers.
"""

import logging
import math

import torch
from torch import Tensor

from ..interface import Download, as_pages
from . import paging
from .driver import Driver, Event
from .outbox import Inbox, Outbox

log = logging.getLogger(__name__)
OUTBOX_SHARE = 128  # of the card's memory; on an H100, more than a step's KV for an 8B model


class Arrival(Download):
    def __init__(self, tensors: list[Tensor], event: Event | torch.cuda.Event) -> None:
        super().__init__(tensors)
        self._event = event

    def ready(self) -> bool:
        return self._event.query()

    def wait(self) -> list[Tensor]:
        self._event.synchronize()
        return super().wait()


class Traffic:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.inbox = driver, Inbox(driver)
        self._written: dict[int, Event | torch.cuda.Event] = {}  # by the address of a layer's pages
        self._gathered: Event | torch.cuda.Event | None = None
        self.outbox: Outbox | None = None
        if driver.host is not None:
            try:
                self.outbox = Outbox(driver, driver.card.memory // OUTBOX_SHARE)
            except RuntimeError as error:
                log.warning("KV will go through host memory, as CUDA IPC failed: %s", str(error).splitlines()[0])

    def upload(self, source: Tensor) -> Tensor:
        target = torch.empty(source.shape, dtype=source.dtype, device=self._driver.device)
        self._driver.send(target, source)
        return target

    def download(self, tensors: list[Tensor]) -> Download:
        return Arrival([self._driver.fetch(tensor) for tensor in tensors], self._driver.mark())

    def begin_writes(self) -> None:
        """Comes before the main stream writes the pool."""
        self._written.clear()
        if self._gathered is not None:
            self._gathered.wait()
            self._gathered = None

    def wrote(self, pages: Tensor) -> None:
        """Lets a layer leave before the rest of the main stream's work is done."""
        self._written[pages.data_ptr()] = self._driver.mark()

    def export_pages(self, layers: Tensor, blocks: Tensor, by_handle: bool) -> Download:
        writes = [self._written.get(pages.data_ptr()) or self._driver.mark() for pages in layers]
        size = _size(layers, blocks)
        with self._driver.on("outgoing"):
            room = self.outbox.reserve(size) if by_handle and self.outbox else None
            staged = room[0] if room else layers.new_empty(size, dtype=torch.uint8)
            indices = self.upload(blocks)
            for write in writes:
                write.wait()
            paging.copy_blocks(layers, indices, as_pages(staged, layers, blocks), into_pool=False)
            self._gathered = self._driver.mark()
            return Arrival([room[1]], self._gathered) if room else self.download([staged])

    def import_pages(self, layers: Tensor, blocks: Tensor, data: Tensor, by_handle: bool) -> None:
        # A sender whose ring is full sends the pages themselves. A ticket is shorter than the smallest block.
        is_ticket = by_handle and len(data) != _size(layers, blocks)
        with self._driver.on("incoming"):
            staged = self.inbox.take(data) if is_ticket else self.upload(data)
            pages, indices, arrived = as_pages(staged, layers, blocks), self.upload(blocks), self._driver.mark()
        self._driver.adopt(staged)
        self._driver.adopt(indices)
        arrived.wait()
        self.begin_writes()
        paging.copy_blocks(layers, indices, pages, into_pool=True)


def _size(layers: Tensor, blocks: Tensor) -> int:
    return len(blocks) * math.prod(layers[:, :, 0].shape) * layers.dtype.itemsize
