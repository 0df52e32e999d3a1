"""The real scheduler and cache under random traffic, with token prefixes standing in for KV."""

from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from splitserve.engine.cache.cache import Cache
from splitserve.engine.protocol.keys import BLOCK_SIZE
from splitserve.engine.protocol.messages import Source
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence

BLOCKS, HOST_BLOCKS = 7, 4
SETTINGS = settings(max_examples=150, stateful_step_count=60, derandomize=True, deadline=None, database=None)
picks = st.integers(0, 7)


class Sampled(Sequence):
    @property
    def logits_from(self):
        return len(self.tokens) - 1


def kv(sequence, position):
    """Like real KV, it depends on every token so far."""
    return hash((sequence.scope, *sequence.tokens[: position + 1]))


class Machine(RuleBasedStateMachine):
    cache_type = Cache

    def __init__(self):
        super().__init__()
        self.cache = self.cache_type(BLOCKS, HOST_BLOCKS)
        self.scheduler = Scheduler(self.cache, max_sequences=4, max_tokens=24)
        self.memory = [[None] * BLOCK_SIZE for _ in range(BLOCKS)]
        self.host = [None] * HOST_BLOCKS
        self.written = {}

    def settle(self):
        spills, loads = self.cache.offload.take_moves()
        for host, block in spills.items():
            self.host[host] = self.memory[block].copy()
        for block, host in loads.items():
            self.memory[block] = self.host[host].copy()

    def write(self, sequence, start, end):
        self.settle()
        for position in range(start, end):
            block = sequence.blocks[position // BLOCK_SIZE]
            assert self.cache.pool.references[block] == 1 and self.cache.pool.keys[block] is None, "wrote shared KV"
            self.memory[block][position % BLOCK_SIZE] = kv(sequence, position)
        for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            self.written[sequence.key(index)] = self.memory[sequence.blocks[index]].copy()

    def pick(self, index):
        return self.scheduler.running[index % len(self.scheduler.running)]

    @rule(
        blocks=st.lists(st.integers(0, 1), max_size=4),
        tail=st.integers(1, BLOCK_SIZE),
        scope=st.sampled_from([b"a", b"b"]),
        remote=st.booleans(),
        priority=st.integers(0, 1),
    )
    def admit(self, blocks, tail, scope, remote, priority):
        tokens = [token for token in blocks for _ in range(BLOCK_SIZE)] + [0] * tail
        self.scheduler.add(Sampled(tokens, scope, priority, Source("peer", "") if remote else None))
        self.scheduler.admit()

    @rule(token=st.integers(0, 1), steps=st.integers(1, 12))
    def chunk(self, token=0, steps=1):
        for _ in range(steps):
            self.scheduler.admit()
            chunks = self.scheduler.plan()
            for chunk in chunks:
                self.write(chunk.sequence, chunk.start, chunk.end)
            self.scheduler.commit(chunks)
            for chunk in chunks:
                if chunk.outputs and chunk.end == BLOCKS * BLOCK_SIZE:
                    self.scheduler.remove(chunk.sequence)
                elif chunk.outputs:
                    chunk.sequence.tokens.append(token)
                    chunk.sequence.streaming = True

    @precondition(lambda self: self.scheduler.running)
    @rule(index=picks, count=st.integers(0, 3))
    def transfer(self, index, count):
        """A count of 0 is a transfer that breaks."""
        sequence = self.pick(index)
        if sequence.source and self.scheduler.is_next(sequence):
            end = min(sequence.computed + count * BLOCK_SIZE, sequence.reusable)
            if end <= sequence.computed:
                sequence.source = None
            elif self.scheduler.grow(sequence, end):
                self.write(sequence, sequence.computed, end)
                self.cache.advance(sequence, end)

    @precondition(lambda self: self.scheduler.running)
    @rule(index=picks, back=st.integers(0, 40))
    def report_old_progress(self, index, back):
        self.cache.advance(self.pick(index), max(0, self.pick(index).computed - back))

    @precondition(lambda self: self.scheduler.running)
    @rule(index=picks)
    def preempt(self, index):
        self.scheduler.preempt(self.pick(index))

    @precondition(lambda self: self.scheduler.running or self.scheduler.waiting)
    @rule(index=picks)
    def abort(self, index):
        live = self.scheduler.running + self.scheduler.waiting
        self.scheduler.remove(live[index % len(live)])

    @rule(count=st.integers(1, BLOCKS))
    def evict(self, count):
        taken = [self.cache.pool.allocate() for _ in range(min(count, self.cache.pool.available))]
        self.settle()
        for block in taken:
            self.memory[block] = ["overwritten"] * BLOCK_SIZE
            self.cache.pool.release(block)

    @invariant()
    def no_block_is_both_free_and_referenced(self):
        pool = self.cache.pool
        held = Counter(block for s in self.scheduler.running for block in s.blocks)
        assert pool.references == [held[block] for block in range(BLOCKS)]
        assert sorted([*pool.empty, *pool.cached, *held]) == list(range(BLOCKS))
        assert not any(s.blocks for s in self.scheduler.waiting)
        assert all(producer in self.scheduler.running for producer in self.cache.producers.values())

    @invariant()
    def no_block_has_two_keys(self):
        pool = self.cache.pool
        assert sorted(pool.holders.items()) == sorted((key, block) for block, key in enumerate(pool.keys) if key)
        assert not any(pool.keys[block] for block in pool.empty)

    @rule()
    def a_hit_returns_what_was_written_for_its_key(self):
        """A rule rather than an invariant, so that offload's copies can stay pending across other rules."""
        self.settle()
        for pool, memory in [(self.cache.pool, self.memory), (self.cache.offload.pool, self.host)]:
            assert all(memory[block] == self.written[key] for key, block in pool.holders.items())
        for s in self.scheduler.running:
            assert all(self.memory[s.blocks[p // BLOCK_SIZE]][p % BLOCK_SIZE] == kv(s, p) for p in range(s.computed))

    def teardown(self):
        self.a_hit_returns_what_was_written_for_its_key()
        live = self.scheduler.running + self.scheduler.waiting
        for sequence in live:
            sequence.source = None
        self.chunk(steps=len(live) * (BLOCKS + 1) * BLOCK_SIZE)
        assert not self.scheduler.running + self.scheduler.waiting, "some sequence never finished"
        assert (self.cache.pool.in_use, self.cache.producers) == (0, {})


def test_invariants_hold():
    run_state_machine_as_test(Machine, settings=SETTINGS)


def test_a_planted_rewind_is_caught():
    class Rewinding(Cache):
        def advance(self, sequence, end):
            super().advance(sequence, end)
            sequence.computed = end

    class Faulty(Machine):
        cache_type = Rewinding

    with pytest.raises(AssertionError, match="wrote shared KV"):
        run_state_machine_as_test(
            Faulty, settings=settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
        )
