"""What every family shares: embeddings, a stack of layers over the residual stream, and a head."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Backend
from ..cache.groups import Group
from ..weights import Weights
from .config import DecoderConfig
from .layers import Mlp, Norm, Output
from .rotary import Rope, rotary_table

Config = TypeVar("Config", bound=DecoderConfig)


class Mixer(Protocol):
    """The part of a layer in which tokens meet, and so the only part with a cache."""

    @property
    def out(self) -> Output: ...

    def mix(self, ops: Backend, x: Tensor, pages: Tensor, batch: Batch, only_outputs: bool) -> Tensor:
        """Caches every row, and returns what `out` takes: for every row, or only for the batch's output rows."""
        ...


class FeedForward(Protocol):
    def add(self, ops: Backend, hidden: Tensor) -> Tensor: ...


class Layer(NamedTuple):
    norm: Norm
    mixer: Mixer
    feed_forward: FeedForward


class Decoder(ABC, Generic[Config]):
    """A family says how to load a mixer, and overrides whatever else it does unlike Llama."""

    def __init__(self, config: Config, weights: Weights, backend: Backend, max_model_len: int) -> None:
        self.config, self.backend, self._max_model_len = config, backend, max_model_len
        self._ranks = weights.ranks
        self.plan = config.cache_plan(backend.kv_dtype.itemsize)
        self._rotaries: dict[Rope, Tensor] = {}
        vocab, hidden = config.vocab_size, config.hidden_size
        self.embedding = weights.matrix({"model.embed_tokens": vocab}, hidden)
        self.layers = [self._load_layer(weights.within(f"model.layers.{i}"), i) for i in range(len(self.plan.places))]
        self.final_norm = self.load_norm(weights, "model.norm")
        self.head = self.embedding if config.tie_word_embeddings else weights.matrix({"lm_head": vocab}, hidden)

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        mixer = self.load_mixer(weights, self.plan.groups[self.plan.places[index].group])
        return Layer(self.load_norm(weights, "input_layernorm"), mixer, self.load_feed_forward(weights, index))

    @abstractmethod
    def load_mixer(self, weights: Weights, group: Group) -> Mixer:
        """The mixer of a layer whose cache is in `group`."""

    def load_feed_forward(self, weights: Weights, index: int) -> FeedForward:
        return Mlp.load(self.config, weights, self.load_norm(weights, "post_attention_layernorm"))

    def load_norm(self, weights: Weights, module: str) -> Norm:
        return Norm(weights.vector(module, self.config.hidden_size), self.config.rms_norm_eps)

    def rotary(self, rope: Rope) -> Tensor:
        if rope not in self._rotaries:
            table = rotary_table(rope, self.config.head_size, self._max_model_len)
            self._rotaries[rope] = table.to(self.backend.device)
        return self._rotaries[rope]

    def embed(self, batch: Batch) -> Tensor:
        return self.backend.embed(batch.tokens, self.embedding)

    def forward(self, pool: Tensor, batch: Batch) -> Tensor:
        """Writes the batch's cache, and returns logits for its output rows."""
        ops, hidden = self.backend, self.run_layers(self.embed(batch), pool, batch)
        return ops.logits(self.final_norm.apply(ops, hidden), self.head)

    def run_layers(self, embedded: Tensor, pool: Tensor, batch: Batch) -> Tensor:
        """The part of a forward pass that every rank runs, on the leader's embeddings."""
        ops, hidden = self.backend, self._ranks.share(self.backend, embedded)
        views = [batch.of_group(group) for group in range(len(self.plan.groups))]
        for layer, place in zip(self.layers, self.plan.places, strict=True):
            last = layer is self.layers[-1]  # once its cache is written, only the rows that need logits go on
            mixed = layer.mixer.mix(ops, layer.norm.apply(ops, hidden), pool[place.layer], views[place.group], last)
            hidden = layer.mixer.out.add(ops, mixed, ops.select(hidden, batch.output_rows) if last else hidden)
            hidden = layer.feed_forward.add(ops, hidden)
        return hidden
