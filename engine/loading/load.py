"""Loads a model, making every check that needs no weights before fetching any."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from ...configs.checkpoint import Checkpoint
from ...configs.settings import EngineConfig
from ...kernels.interface import Backend
from ...kernels.reference import ReferenceBackend
from ..cache.groups import CachePlan
from ..models.config import DecoderConfig
from ..models.families import Family, Model, identify
from ..protocol.keys import BLOCK_SIZE
from ..protocol.messages import Layout
from ..weights import Parameter, Weights
from .backends import choose_device, choose_dtype, choose_kv_dtype, open_backend
from .disk_cache import cached_file
from .memory import pool_blocks
from .packed import map_tensors, write_tensors
from .sources import DummySource, SafetensorsSource


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    model: Model
    backend: Backend
    plan: CachePlan
    blocks: int
    layout: Layout
    weight_bytes: int


def load(checkpoint: Checkpoint, settings: EngineConfig, backend: Backend | None = None) -> Loaded:
    """A given `backend` overrides the settings' device and dtype."""
    family, config = identify(checkpoint)
    device = backend.device if backend else choose_device(settings)
    dtype = backend.dtype if backend else choose_dtype(settings, config)
    kv_dtype = backend.kv_dtype if backend else choose_kv_dtype(settings, device, dtype)
    parameters = _list_parameters(family, config)
    weight_bytes = sum(parameter.elements for parameter in parameters) * dtype.itemsize
    plan = CachePlan.build(config.layer_kinds, config.kv_heads, config.head_size, kv_dtype.itemsize)
    blocks = pool_blocks(settings, device, weight_bytes, plan, checkpoint.max_model_len)

    source = DummySource(device) if settings.load_format == "dummy" else SafetensorsSource(checkpoint.weight_files())
    backend = backend or open_backend(settings, device, dtype)
    dtype_name = str(dtype).removeprefix("torch.")
    layout = Layout(
        checkpoint.config_digest, checkpoint.tokenizer_digest, source.digest, dtype_name, BLOCK_SIZE, backend.kv_format
    )
    prepared = _prepare(parameters, source, backend)
    if backend.weight_format is None:
        tensors = dict(prepared)
    else:
        key = f"{layout} {backend.weight_format} {parameters}"
        tensors = map_tensors(cached_file("weights", key, lambda out: write_tensors(out, prepared)))
    model = family.build(config, Weights(lambda parameter: tensors[parameter.name]), backend, checkpoint.max_model_len)
    return Loaded(checkpoint, model, backend, plan, blocks, layout, weight_bytes)


def _list_parameters(family: Family, config: DecoderConfig) -> list[Parameter]:
    parameters: list[Parameter] = []

    def note(parameter: Parameter) -> Tensor:
        parameters.append(parameter)
        return torch.empty(0)

    family.build(config, Weights(note), ReferenceBackend(torch.float32), 1)
    return parameters


def _prepare(
    parameters: list[Parameter], source: SafetensorsSource | DummySource, backend: Backend
) -> Iterator[tuple[str, Tensor]]:
    for parameter in track(parameters, "Loading weights", console=Console(stderr=True)):
        whole = torch.cat([source.read(name, shape) for name, shape in parameter.parts])
        ready = backend.pack(whole, parameter.gated) if whole.ndim == 2 else whole.to(backend.device, torch.float32)
        yield parameter.name, ready
