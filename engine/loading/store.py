"""Turns a source's tensors into a back end's, through the disk cache where the back end packs them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from ...kernels.interface import Backend, Quantized, Scheme
from ..parallel.shards import Cuts
from ..protocol.messages import Layout
from ..weights import Parameter
from .disk_cache import cache_path, cached_file
from .fp8 import Fp8Source
from .packed import map_tensors, write_tensors
from .sources import DummySource, SafetensorsSource

Source = SafetensorsSource | DummySource | Fp8Source


@dataclass(frozen=True)
class Store:
    source: Source
    backend: Backend
    layout: Layout
    cuts: Cuts

    def plain(self, parameters: list[Parameter]) -> dict[str, Tensor]:
        return self._keep(self._key(parameters, None), self._pack(parameters))

    def quantized(self, parameters: list[Parameter], scheme: Scheme) -> dict[str, Quantized]:
        tensors = self._keep(self._key(parameters, scheme), self._quantize(parameters, scheme))
        names = [parameter.name for parameter in parameters]
        return {name: Quantized(*(tensors[f"{name} {field}"] for field in Quantized._fields)) for name in names}

    def is_cached(self, parameters: list[Parameter], scheme: Scheme) -> bool:
        return cache_path("weights", self._key(parameters, scheme)).exists()

    def _key(self, parameters: list[Parameter], scheme: Scheme | None) -> str:
        return f"{self.layout} {self.backend.weight_format} {scheme} {parameters}{self.cuts.by_name or ''}"

    def _keep(self, key: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        if self.backend.weight_format is None:
            return dict(tensors)
        return map_tensors(cached_file("weights", key, lambda out: write_tensors(out, tensors)))

    def _pack(self, parameters: list[Parameter]) -> Iterator[tuple[str, Tensor]]:
        backend = self.backend
        for parameter in track(parameters, "Loading weights", console=Console(stderr=True)):
            whole = parameter.assemble(self.cuts.values(self.source.read))
            ready = backend.pack(whole, parameter.gated) if whole.ndim == 2 else whole.to(backend.device, torch.float32)
            yield parameter.name, ready

    def _quantize(self, parameters: list[Parameter], scheme: Scheme) -> Iterator[tuple[str, Tensor]]:
        source, backend, cuts = self.source, self.backend, self.cuts
        # A small copy is made while the worker serves, when a progress bar would only mislead.
        console = Console(stderr=True, quiet=scheme != self.layout.quantization)
        for parameter in track(parameters, f"Loading {scheme} weights", console=console):
            if scheme == "fp8" and isinstance(source, Fp8Source):
                reads = cuts.values(source.codes), cuts.scales(source.scales)
                ready = Quantized(*(parameter.assemble(read).to(backend.device) for read in reads))
            else:
                ready = backend.quantize(parameter.assemble(cuts.values(source.read)), parameter.gated, scheme)
            yield from ((f"{parameter.name} {field}", tensor) for field, tensor in ready._asdict().items())
