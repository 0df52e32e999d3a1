"""The real scheduler and cache under random traffic, with token prefixes standing in for KV."""

from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from splitserve.engine.cache.cache import Cache
from splitserve.engine.cache.groups import Attention, Group, Recurrent
from splitserve.engine.cache.tables import most_blocks
from splitserve.engine.protocol.keys import BLOCK_SIZE
from splitserve.engine.protocol.messages import Source
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence

LONGEST, STEP, HOST_BLOCKS = 7 * BLOCK_SIZE, 24, 6
FULL, WINDOW, STATE = Group(Attention()), Group(Attention(20)), Group(Recurrent(1), width=2)
SETTINGS = settings(max_examples=70, stateful_step_count=60, derandomize=True, deadline=None, database=None)
picks = st.integers(0, 7)


class Sampled(Sequence):
    @property
    def logits_from(self):
        return len(self.tokens) - 1


def kv(sequence, group, position):
    """Like real KV, it depends on every token so far."""
    return hash((sequence.scope, group, *sequence.tokens[: position + 1]))


def slot_contents(sequence, group, slot):
    table = sequence.tables[group]
    if isinstance(table.group.kind, Recurrent):
        return [kv(sequence, group, (slot // 2 + 1) * BLOCK_SIZE - 1), slot % 2]
    return [kv(sequence, group, slot * BLOCK_SIZE + offset) for offset in range(BLOCK_SIZE)]


class Machine(RuleBasedStateMachine):
    def __init__(self, groups, cache_type=Cache):
        super().__init__()
        self.size = most_blocks(groups, LONGEST, STEP)
        self.cache = cache_type(groups, self.size, HOST_BLOCKS)
        self.scheduler = Scheduler(self.cache, max_sequences=4, max_tokens=STEP)
        self.memory = [[] for _ in range(self.size)]
        self.host = [None] * HOST_BLOCKS
        self.written = {}

    def settle(self):
        spills, loads = self.cache.offload.take_moves()
        for host, block in spills.items():
            self.host[host] = self.memory[block].copy()
        for block, host in loads.items():
            self.memory[block] = self.host[host].copy()

    def write(self, block, offset, values):
        assert self.cache.pool.references[block] == 1 and self.cache.pool.keys[block] is None, "wrote shared KV"
        self.memory[block][offset:] = values

    def compute(self, sequence, start, end):
        """Reads and writes what kernels would, through the tables that they would get."""
        self.settle()
        for group, table in enumerate(sequence.tables):
            if isinstance(table.group.kind, Recurrent):
                for part in range(2):
                    assert not start or self.memory[table.blocks[part]] == [kv(sequence, group, start - 1), part]
                    self.write(table.blocks[2 + part], 0, [kv(sequence, group, end - 1), part])
            else:
                for p in range(start, end):
                    self.write(table.blocks[p // BLOCK_SIZE], p % BLOCK_SIZE, [kv(sequence, group, p)])
                for p in range(max(0, start + 1 - (table.group.kind.window or LONGEST)), start):
                    assert self.memory[table.blocks[p // BLOCK_SIZE]][p % BLOCK_SIZE] == kv(sequence, group, p)
            for slot in range(start // BLOCK_SIZE * table.group.width, end // BLOCK_SIZE * table.group.width):
                self.written[table.key(slot)] = slot_contents(sequence, group, slot)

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
                self.compute(chunk.sequence, chunk.start, chunk.end)
            self.scheduler.commit(chunks)
            for chunk in chunks:
                if chunk.outputs and chunk.end == LONGEST:
                    self.scheduler.remove(chunk.sequence)
                elif chunk.outputs:
                    chunk.sequence.tokens.append(token)
                    chunk.sequence.streaming = True

    @precondition(lambda self: self.scheduler.running)
    @rule(index=picks, count=st.integers(0, 12), ends=st.booleans())
    def transfer(self, index, count, ends):
        """Up to `count` blocks come, and then the transfer `ends`, whole or broken, or stays under way."""
        sequence, pool = self.pick(index), self.cache.pool
        if not sequence.source or not self.scheduler.is_next(sequence):
            return
        wanted = [(group, slot) for group, slots in enumerate(self.cache.pin_present(sequence)) for slot in slots]
        for group, slot in wanted[:count]:
            if not self.scheduler.make_room(sequence, 1):
                return
            block, key = pool.allocate(), sequence.tables[group].key(slot)
            self.settle()
            self.written[key] = slot_contents(sequence, group, slot)
            self.write(block, 0, self.written[key])
            sequence.received.append(pool.publish(block, key))
        if ends:
            self.cache.reuse(sequence)
            sequence.source = None
            assert count < len(wanted) or sequence.computed == sequence.reusable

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

    @rule(count=st.integers(1, 12))
    def evict(self, count):
        taken = [self.cache.pool.allocate() for _ in range(min(count, self.cache.pool.available))]
        self.settle()
        for block in taken:
            self.memory[block] = ["overwritten"] * BLOCK_SIZE
            self.cache.pool.release(block)

    @invariant()
    def no_block_is_both_free_and_referenced(self):
        pool = self.cache.pool
        held = Counter(
            block
            for s in self.scheduler.running
            for part in [s.received, *(t.held for t in s.tables)]
            for block in part
        )
        assert pool.references == [held[block] for block in range(self.size)]
        assert sorted([*pool.empty, *pool.cached, *held]) == list(range(self.size))
        assert not any(s.blocks_held for s in self.scheduler.waiting)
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

    def teardown(self):
        self.a_hit_returns_what_was_written_for_its_key()
        live = self.scheduler.running + self.scheduler.waiting
        for sequence in live:
            sequence.source = None
            if sequence.received:
                self.cache.reuse(sequence)
        self.chunk(steps=len(live) * 2 * LONGEST)
        assert not self.scheduler.running + self.scheduler.waiting, "some sequence never finished"
        assert (self.cache.pool.in_use, self.cache.producers) == (0, {})


@pytest.mark.parametrize("groups", [(FULL,), (WINDOW,), (WINDOW, FULL), (STATE, FULL), (FULL, STATE, WINDOW)])
def test_invariants_hold(groups):
    run_state_machine_as_test(lambda: Machine(groups), settings=SETTINGS)


def test_a_planted_rewind_is_caught():
    class Rewinding(Cache):
        def advance(self, sequence, end):
            super().advance(sequence, end)
            sequence.computed = end

    with pytest.raises(AssertionError, match="wrote shared KV"):
        run_state_machine_as_test(
            lambda: Machine((FULL,), Rewinding),
            settings=settings(SETTINGS, max_examples=2000, phases=[Phase.generate], report_multiple_bugs=False),
        )
