"""`--draft-model`: a drafter with a pool of its own, in which it catches up with each stream."""

from dataclasses import replace

from pydantic import ByteSize

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...configs.settings import EngineConfig, ModelConfig
from ..cache.cache import Cache
from ..cache.groups import Recurrent
from ..cache.pages import Pages
from ..cache.tables import most_blocks
from ..generation import Generation
from ..loading.load import Loaded, load
from ..runner import Runner
from ..scheduler import Chunk, Scheduler
from ..sequence import Sequence
from .drafter import LONGEST_DRAFT, Drafter, warm

POOL_TOKENS = 16384  # for all streams together
CATCH_UP_TOKENS = 128  # in one step
CATCH_UP_RATIO = 8  # the most tokens worth catching up on, for each that a stream may still generate


class Shadow(Sequence):
    """Shares a stream's list of tokens."""

    @property
    def logits_from(self) -> int:
        return len(self.tokens) - 1


class DraftModel(Drafter):
    def __init__(self, draft: Loaded, settings: EngineConfig) -> None:
        self._context = draft.checkpoint.max_model_len
        self._cache = Cache(draft.plan.groups, draft.blocks, prefix_caching=settings.prefix_caching)
        self._shadows: dict[Generation, Shadow] = {}
        limits = Scheduler(self._cache, CATCH_UP_TOKENS, CATCH_UP_TOKENS)
        super().__init__(draft.backend, Runner(draft, Pages(draft.backend, draft.plan, self._cache), limits))
        for power in range(CATCH_UP_TOKENS.bit_length()):  # a GPU compiles kernels for each class of size
            warm(self._runner, limits, min(1 << power, self._context))

    def chances(self, stream: Generation, most: int) -> list[float]:
        return super().chances(stream, most if self._can_follow(stream) else 0)

    def forget(self, stream: Generation) -> None:
        super().forget(stream)
        if shadow := self._shadows.pop(stream, None):
            self._cache.release(shadow)

    def _can_follow(self, stream: Generation) -> bool:
        shadow, end = self._shadows.get(stream), len(stream.tokens) + LONGEST_DRAFT
        computed, held = (shadow.computed, shadow.blocks_held) if shadow else (0, 0)
        remaining = stream.reply.request.max_tokens - stream.reply.length
        return (
            end <= self._context
            and len(stream.tokens) - computed <= CATCH_UP_RATIO * remaining
            and most_blocks(self._cache.groups, end, CATCH_UP_TOKENS + LONGEST_DRAFT) - held
            <= self._cache.pool.available
        )

    def _openings(self, rooms: dict[Generation, int]) -> dict[Generation, Chunk]:
        """A stream that is too far behind gets what is left of this step's catching up, and no drafts."""
        openings, budget = {}, CATCH_UP_TOKENS
        for stream in rooms:
            if not budget or not self._can_follow(stream):
                continue
            shadow = self._shadows.get(stream) or self._open(stream)
            chunk = Chunk(shadow, shadow.computed, min(len(shadow.tokens), shadow.computed + budget), 1)
            budget -= chunk.end - chunk.start
            for table in shadow.tables:
                table.grow(chunk.end + LONGEST_DRAFT)
            if chunk.end == len(shadow.tokens):
                openings[stream] = chunk
            else:
                self._runner.run([chunk])
                self._cache.advance(shadow, chunk.end)
        return openings

    def propose(self, rooms: dict[Generation, int], least: float) -> dict[Generation, list[int]]:
        drafts = super().propose(rooms, least)
        for stream in drafts:
            self._cache.advance(self._shadows[stream], len(stream.tokens))
        return drafts

    def _open(self, stream: Generation) -> Shadow:
        shadow = self._shadows[stream] = Shadow(stream.tokens, stream.scope)
        self._cache.open(shadow)
        self._cache.reuse(shadow)
        return shadow


def load_draft(target: Loaded, settings: EngineConfig) -> tuple[Loaded, Loaded | None]:
    """The target, whose pool has given up the memory that the draft model takes, and the draft model."""
    if settings.draft_model is None or settings.speculate == "off":
        return target, None
    checkpoint = Checkpoint.open(ModelConfig(model=settings.draft_model, max_model_len=None))
    if _vocabulary(checkpoint) != _vocabulary(target.checkpoint):
        raise StartupError(f"{settings.draft_model} cannot draft for this model: their vocabularies differ")
    context = min(checkpoint.max_model_len, target.checkpoint.max_model_len, POOL_TOKENS)
    checkpoint = Checkpoint(ModelConfig(model=settings.draft_model, max_model_len=context), checkpoint.folder)
    draft = load(checkpoint, settings.model_copy(update={"kv_cache_memory": None}), target.backend)
    if any(isinstance(group.kind, Recurrent) for group in draft.plan.groups):
        raise StartupError(f"{settings.draft_model} cannot draft: its recurrent state could not take a draft back")
    draft = replace(draft, blocks=most_blocks(draft.plan.groups, POOL_TOKENS, POOL_TOKENS))

    # A stated --kv-cache-memory is for KV alone. By default the pool may have all that the weights leave.
    taken = draft.blocks * draft.plan.block_bytes + (0 if settings.kv_cache_memory else draft.weight_bytes)
    blocks = target.blocks + taken // -target.plan.block_bytes
    step_tokens = settings.step_tokens(target.backend.device.type)
    if blocks < most_blocks(target.plan.groups, target.checkpoint.max_model_len, step_tokens):
        raise StartupError(
            f"{settings.draft_model} takes {ByteSize(taken).human_readable()} from the KV pool, which leaves too "
            "little for one request: raise --kv-cache-memory or lower --max-model-len"
        )
    return replace(target, blocks=blocks), draft


def _vocabulary(checkpoint: Checkpoint) -> tuple[int, object]:
    return checkpoint.vocab_size, checkpoint.read_json("tokenizer.json")["model"]["vocab"]
