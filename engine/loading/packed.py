"""Packed weights as one mapped file, so that a host's workers share one copy and later starts skip the packing.

The file holds tensors at aligned offsets, then their index in msgpack, then the index's length in 8 bytes.
"""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

ALIGNMENT = 4096
MADV_COLLAPSE = 25  # Linux's, which Python does not name


class Entry(msgspec.Struct, array_like=True):
    offset: int
    size: int
    dtype: str
    shape: list[int]


def write_tensors(out: BinaryIO, tensors: Iterable[tuple[str, Tensor]]) -> None:
    index: dict[str, Entry] = {}
    for name, tensor in tensors:
        out.write(bytes(-out.tell() % ALIGNMENT))
        index[name] = Entry(out.tell(), tensor.nbytes, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
        out.write(tensor.flatten().view(torch.uint8).numpy().data)
    encoded = msgspec.msgpack.encode(index)
    out.write(encoded + len(encoded).to_bytes(8))


def map_tensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        # torch wants a writable buffer; a private mapping shares its pages as long as nobody writes.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    data = torch.frombuffer(mapping, dtype=torch.uint8)
    # Weights stream faster from huge pages. The first advice covers what is yet to be read from disk, and the second
    # what is already cached in small pages. Not every system can do either. It may take seconds, so it goes through
    # ctypes, which lets other threads run meanwhile.
    for advice in (mmap.MADV_HUGEPAGE, MADV_COLLAPSE) if hasattr(mmap, "MADV_HUGEPAGE") else ():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t(len(data)), advice)
    index = msgspec.msgpack.decode(mapping[-8 - int.from_bytes(mapping[-8:]) : -8], type=dict[str, Entry])
    return {
        name: data[entry.offset : entry.offset + entry.size].view(getattr(torch, entry.dtype)).view(entry.shape)
        for name, entry in index.items()
    }
