"""Where parameter values come from."""

import hashlib
import math
import zlib
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...configs.errors import StartupError
from .disk_cache import cached_file
from .layouts import locate

DUMMY_PERIOD = 65521  # a prime, so that a matrix's rows differ


class SafetensorsSource:
    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self.digest = hashlib.sha256(b"".join(_file_digest(file) for file in files)).hexdigest()[:16]

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self.find(name, shape)) is None:
            raise StartupError(f"the weights in {self._files[0].parent} have no tensor {name}")
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor

    def find(self, name: str, shape: tuple[int, ...] = ()) -> Tensor | None:
        if (found := locate(name, shape, self._homes)) is None:
            return None
        # Opening for each tensor lets go of the shard's pages as loading goes on.
        with safe_open(self._homes[found.name], "pt") as shard:
            return shard.get_tensor(found.name)[found.part]

    @cached_property
    def _homes(self) -> dict[str, Path]:
        homes: dict[str, Path] = {}
        for file in self._files:
            try:
                with safe_open(file, "pt") as shard:
                    homes |= dict.fromkeys(shard.keys(), file)
            except SafetensorError as error:
                raise StartupError(f"{file} is damaged: {error}") from None
        return homes


class DummySource:
    """Random values that are the same on every worker."""

    digest = "dummy"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        count = math.prod(shape)
        values = torch.empty(min(count, DUMMY_PERIOD), device=self._device).uniform_(-0.03, 0.03, generator=generator)
        if count > DUMMY_PERIOD:  # drawing billions would take minutes
            values = values.bfloat16().repeat(-(-count // DUMMY_PERIOD))[:count]
        values = values.view(shape)
        return values + 1 if name.endswith("norm.weight") else values


def _file_digest(path: Path) -> bytes:
    """The SHA-256 of every byte, worked out once for each state of the file."""
    facts = path.stat()
    state = f"{path.resolve()} {facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    with path.open("rb") as weights:
        known = cached_file("digests", state, lambda out: out.write(hashlib.file_digest(weights, "sha256").digest()))
    return known.read_bytes()
