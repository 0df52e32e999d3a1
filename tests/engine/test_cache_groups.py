"""The layer-to-group table, and what each kind of group needs."""

from dataclasses import replace

import pytest

from splitserve.engine.cache.cache import Cache
from splitserve.engine.cache.groups import Attention, CachePlan, Group, Place, Recurrent
from splitserve.engine.cache.tables import most_blocks
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence

FULL, WINDOW, STATE = Attention(), Attention(32), Recurrent(state_bytes=5000)


def plan(*kinds):
    return CachePlan.build(kinds, kv_heads=2, head_size=16, element_bytes=2)


@pytest.mark.parametrize("other", [WINDOW, STATE])
@pytest.mark.parametrize("first", [0, 1, 2])
def test_each_layer_gets_its_own_kinds_rule(other, first):
    kinds = ([other, other, FULL] * 3)[first : first + 7]
    built = plan(*kinds)
    assert [built.groups[place.group].kind for place in built.places] == kinds
    assert built.layers == kinds.count(FULL)


def test_a_state_takes_as_many_blocks_as_it_fills():
    assert [group.width for group in plan(STATE, FULL).groups] == [3, 1]  # a layer of a block holds 2,048 bytes


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ((Place(0, 0), Place(0, 0)), "its own"),
        ((Place(0, 0),), "exactly one"),
        ((Place(1, 0), Place(0, 0)), "but its group is"),
        ((Place(0, 0), Place(2, 0)), "outside"),
        ((Place(0, 0), Place(-1, 0)), "outside"),
        ((Place(0, 0), Place(1, 1)), "outside"),
    ],
)
def test_a_bad_table_is_refused(places, cause):
    with pytest.raises(ValueError, match=cause):
        replace(plan(WINDOW, FULL), places=places)


def test_what_it_takes_to_resume():
    assert Group(FULL).needed(160) == range(10)
    assert [Group(Attention(window)).needed(160) for window in (32, 33, 34)] == [
        range(8, 10),
        range(8, 10),
        range(7, 10),
    ]
    assert (Group(STATE, 3).needed(160), Group(STATE, 3).needed(0)) == (range(27, 30), range(0))


@pytest.mark.parametrize(("spare", "reached"), [(0, 160), (10, 400)])
def test_a_window_comes_from_host_memory_only_if_it_fits_beside_the_one_held(spare, reached):
    cache = Cache((Group(FULL), Group(Attention(160))), blocks=50, host_blocks=50)
    scheduler, pool = Scheduler(cache, 1, 16), cache.pool
    first, start, second = (Sequence([*range(length)], b"") for length in (400, 160, 401))
    for sequence in (first, start, second):
        cache.open(sequence)
    scheduler.grow(first, 400)
    cache.advance(first, 400)
    cache.release(first)
    for block in [pool.allocate() for _ in range(pool.size)]:
        pool.release(block)
    cache.reuse(start, room=20)
    cache.release(start)
    cache.reuse(second)
    while pool.available > most_blocks(cache.groups, 401, 16) - second.blocks_held + spare:
        pool.allocate()
    assert second.computed == 160
    assert scheduler.is_next(second) and second.computed == reached
