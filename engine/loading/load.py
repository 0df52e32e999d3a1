"""Loads a model, making every check that needs no weights before fetching any."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from ...configs.checkpoint import Checkpoint
from ...configs.settings import EngineConfig
from ...kernels.interface import Backend, Scheme
from ...kernels.reference import ReferenceBackend
from ..cache.groups import CachePlan
from ..models.config import DecoderConfig
from ..models.families import Family, Model, identify
from ..parallel.ranks import ALONE, Ranks
from ..parallel.shards import Cuts, divide, in_layers
from ..protocol.keys import BLOCK_SIZE
from ..protocol.messages import Layout
from ..weights import Parameter, Weights
from .backends import choose_device, choose_dtype, choose_kv_dtype, choose_scheme, open_backend
from .fp8 import Fp8Source, is_fp8
from .memory import pool_blocks
from .quantization import Division
from .sources import DummySource, SafetensorsSource
from .store import Source, Store

SMALL_SCHEME: Scheme = "int6"


@dataclass(frozen=True)
class SmallCopy:
    """What `load_small_copy` needs."""

    store: Store
    division: Division
    weights: Weights
    build: Callable[[Weights], Model]

    @property
    def size(self) -> int:
        """The bytes that it adds, in memory and on disk."""
        return self.division.quantized_bytes

    @property
    def cached(self) -> bool:
        return self.store.is_cached(self.division.quantized, SMALL_SCHEME)


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    model: Model
    backend: Backend
    plan: CachePlan
    blocks: int
    layout: Layout
    small_copy: SmallCopy | None  # None if the back end makes none, or the model is quantised or divided
    weight_bytes: int


def load(
    checkpoint: Checkpoint, settings: EngineConfig, backend: Backend | None = None, ranks: Ranks = ALONE
) -> Loaded:
    """Loads this rank's shard, by default the whole model. A given `backend` overrides the device and dtype."""
    family, whole = identify(checkpoint)
    config, parameters, cuts = _shard(family, whole, ranks)
    device = backend.device if backend else choose_device(settings, ranks.rank)
    dtype = backend.dtype if backend else choose_dtype(settings, config)
    kv_dtype = backend.kv_dtype if backend else choose_kv_dtype(settings, device, dtype)
    scheme = choose_scheme(settings, device, backend, is_fp8(checkpoint))
    source = cache(partial(_open_source, checkpoint, settings, device))
    if scheme == "fp8" and is_fp8(checkpoint) and isinstance(published := source(), Fp8Source):
        # Only the weights themselves tell for sure which matrices are in FP8, and so how much memory they take.
        parameters = [replace(p, quantizable=p.quantizable and published.holds(p)) for p in parameters]
    division = Division.of(parameters, scheme, config.tie_word_embeddings)
    weight_bytes = division.plain_bytes(dtype.itemsize) + division.quantized_bytes
    plan = config.cache_plan(kv_dtype.itemsize)
    blocks = pool_blocks(settings, device, weight_bytes, plan, checkpoint.max_model_len)

    digests = checkpoint.config_digest, checkpoint.tokenizer_digest, source().digest
    backend = backend.local if backend else open_backend(settings, device, dtype)
    layout = Layout(*digests, str(dtype).removeprefix("torch."), BLOCK_SIZE, backend.kv_format, scheme)
    store = Store(source(), backend, layout, cuts)
    tensors = store.plain(division.plain)
    weights = Weights(lambda parameter: tensors.get(parameter.name, torch.empty(0)), ranks=ranks)
    if scheme:
        weights = replace(weights, quantized=store.quantized(division.quantized, scheme))

    def build(weights: Weights) -> Model:
        return family.build(config, weights, backend, checkpoint.max_model_len)

    small = Division.of(parameters, SMALL_SCHEME, config.tie_word_embeddings)
    has_copy = SMALL_SCHEME in backend.schemes and not scheme and ranks.size == 1
    copy = SmallCopy(store, small, weights, build) if has_copy else None
    return Loaded(checkpoint, build(weights), backend, plan, blocks, layout, copy, weight_bytes)


def load_small_copy(loaded: Loaded) -> Model:
    """The same model in fewer bits, to draft with. It shares the back end, the pool and all unquantised tensors.

    Packing runs on the back end, so another thread than the back end's may call this only once the copy is cached.
    """
    if (copy := loaded.small_copy) is None:
        raise ValueError("this model has no small copy")
    return copy.build(replace(copy.weights, quantized=copy.store.quantized(copy.division.quantized, SMALL_SCHEME)))


def _open_source(checkpoint: Checkpoint, settings: EngineConfig, device: torch.device) -> Source:
    if settings.load_format == "dummy":
        return DummySource(device)
    stored = SafetensorsSource(checkpoint.weight_files())
    return Fp8Source(stored) if is_fp8(checkpoint) else stored


def _shard(family: Family, whole: DecoderConfig, ranks: Ranks) -> tuple[DecoderConfig, list[Parameter], Cuts]:
    everything = _list_parameters(family, whole, ALONE)
    if ranks.size == 1:
        return whole, everything, Cuts({})
    *earlier, config = divide(whole, ranks.size)[: ranks.rank + 1]
    own = [parameter for parameter in _list_parameters(family, config, ranks) if ranks.leads or in_layers(parameter)]
    return config, own, Cuts.of(everything, [_list_parameters(family, other, ALONE) for other in earlier], own)


def _list_parameters(family: Family, config: DecoderConfig, ranks: Ranks) -> list[Parameter]:
    parameters: list[Parameter] = []

    def note(parameter: Parameter) -> Tensor:
        parameters.append(parameter)
        return torch.empty(0)

    family.build(config, Weights(note, ranks=ranks), ReferenceBackend(torch.float32), 1)
    return parameters
