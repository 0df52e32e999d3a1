"""Compiles kernels to C functions and keeps them on disk, and packs their arguments.

Arguments are a NamedTuple of 64-bit fields: tensors on Python's side, typed pointers on the kernel's. The dtype
reaches a kernel only through those types, because Numba's cache never hits for a closure.
"""

import fcntl
import functools
import hashlib
import struct
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import numba
import torch
from numba import types
from numba.core import config

from . import target
from .language import BF16, FP16, OPTIONS
from .task import Task
from .tile import terms_per_step

ELEMENTS = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: types.float32}

_loaded: dict[tuple[Callable[..., None], Any], Any] = {}  # machine code lives as long as the process


@functools.cache
def source_digest() -> str:
    """Numba's cache notices edits only to a kernel's own file, so the folder's name covers all of them."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


def pack_fields(fields: tuple[Any, ...]) -> "array[int]":
    """The caller keeps the tensors alive."""
    return array("q", map(_word, fields))


def _word(field: "torch.Tensor | array[int] | float | None") -> int:
    if isinstance(field, array):
        return field.buffer_info()[0]
    if isinstance(field, torch.Tensor):
        # An empty view has no data_ptr, but a replay may find rows there.
        return field.data_ptr() or field.untyped_storage().data_ptr() + int(field.storage_offset()) * field.itemsize
    return struct.unpack("q", struct.pack("d", field))[0] if isinstance(field, float) else field or 0


class Compiler:
    def __init__(self, dtype: torch.dtype, cache_folder: Path) -> None:
        self.pair = terms_per_step(ELEMENTS[dtype])
        self.operand = dtype if self.pair == 2 else torch.float32
        self._elements = {"stored": ELEMENTS[dtype], "operand": ELEMENTS[self.operand]}
        machine = hashlib.sha256(f"{numba.__version__} {target.FEATURES}".encode()).hexdigest()[:12]
        self._folder = cache_folder / "kernels" / f"{source_digest()}-{machine}"

    def compile(self, function: Callable[..., None], *parameters: type) -> Any:
        """A NamedTuple parameter is passed as a pointer, except `Task`."""
        signature = types.void(*(self._parameter(parameter) for parameter in parameters))
        if (function, signature) not in _loaded:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Numba's index is not safe against two writers, and a process that waits here need not compile.
            with open(self._folder / f"{function.__name__}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                settings: Any = config
                before, settings.CACHE_DIR = settings.CACHE_DIR, str(self._folder)
                try:
                    _loaded[function, signature] = numba.cfunc(signature, cache=True, **OPTIONS)(function)
                finally:
                    settings.CACHE_DIR = before
        return _loaded[function, signature]

    def _parameter(self, kind: type) -> Any:
        if kind is int:
            return types.int64
        fields = types.NamedTuple([self._field(field) for field in kind.__annotations__.values()], kind)
        return fields if kind is Task else types.CPointer(fields)

    def _field(self, annotation: Any) -> Any:
        if annotation in (int, float):
            return types.int64 if annotation is int else types.float64
        element = get_args(annotation)[1]
        return types.CPointer(self._elements.get(element, element))
