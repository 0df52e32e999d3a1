from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.configs.router import RouterConfig
from splitserve.engine.protocol.keys import BLOCK_SIZE, chain
from splitserve.engine.protocol.messages import Status
from splitserve.router.affinity import PrefixMemory
from splitserve.router.job import Job
from splitserve.router.placement import AFFINITY_REQUESTS, Placement
from splitserve.router.registry import Registry, Worker
from splitserve.router.stream import Stream
from support.fake_worker import FakeWorker
from support.routing import request, small_checkpoint


class Fleet:
    def __init__(self, *roles, **settings):
        self.registry = Registry(small_checkpoint())
        for index, role in enumerate(roles):
            self.registry.add(Worker(bytes([index]), FakeWorker("", small_checkpoint()).info, Status(role)))
        self.workers = list(self.registry)
        self.choose = Placement(self.registry, RouterConfig(**settings)).choose

    def occupy(self, request):
        place = self.choose(request)
        Job(request, Stream(), 0, 0.0).attach(len(place.worker.jobs), *place)
        return place


@pytest.mark.parametrize(
    ("roles", "fields", "expected"),
    [
        ("prefill decode", {}, ("decode", "prefill")),
        ("prefill mixed", {}, ("mixed", "prefill")),
        ("prefill decode", dict(prompt=range(BLOCK_SIZE + 1)), ("decode", "prefill")),
        ("prefill decode", dict(prompt=range(BLOCK_SIZE)), ("decode", None)),
        ("prefill decode", dict(prompt_logprobs=0), ("decode", None)),
        ("prefill decode", dict(max_tokens=1), ("prefill", None)),
        ("prefill decode", dict(max_tokens=0), ("prefill", None)),
        ("prefill prefill", {}, ("prefill", None)),
        ("decode", dict(max_tokens=0), ("decode", None)),
        ("mixed mixed", {}, ("mixed", None)),
    ],
)
def test_roles(roles, fields, expected):
    place = Fleet(*roles.split()).choose(request(**fields))
    assert tuple(worker and worker.status.role for worker in place) == expected


def test_round_robin_ignores_load_and_least_loaded_counts_other_routers_requests():
    for policy, expected in (("round_robin", [0, 1, 2, 0, 1, 2]), ("least_loaded", [1, 2, 1, 2, 1, 2])):
        fleet = Fleet("mixed", "mixed", "mixed", policy=policy)
        fleet.registry.update(fleet.workers[0], Status("mixed", running=3, waiting=2))
        assert [fleet.workers.index(fleet.occupy(request()).worker) for _ in range(6)] == expected


def test_chats_that_share_a_long_system_prompt_spread_out_and_then_stay():
    fleet = Fleet("prefill", "prefill", "decode", "decode")
    system = list(range(1500))
    for _ in range(2 * AFFINITY_REQUESTS + 4):  # a crowd has put the system prompt everywhere
        fleet.occupy(request(prompt=system))
    for worker in fleet.workers:
        for job in list(worker.jobs.values()):
            job.detach()
    chats = [system + [2000 + chat] * 40 for chat in range(4)]
    homes = [fleet.occupy(request(prompt=prompt)) for prompt in chats]
    assert len({home.worker for home in homes}) == len({home.source for home in homes}) == 2
    for turn in range(1, 10):
        for chat in (0, 2, 1, 3):
            assert fleet.choose(request(prompt=chats[chat] + [7] * 40 * turn)) == homes[chat]


def test_a_burst_shares_one_prefill_until_load_outweighs_it():
    fleet = Fleet(*["prefill"] * 3, *["decode"] * 3)
    places = [fleet.occupy(request(prompt=[*range(1500), *[user] * 60])) for user in range(300)]
    assert len(set(places[:8])) == 1
    for side in zip(*places, strict=True):
        loads = Counter(side).values()
        assert len(loads) == 3 and max(loads) - min(loads) <= AFFINITY_REQUESTS


def test_affinity_does_not_cross_tenants():
    fleet = Fleet("mixed", "mixed")
    first = fleet.occupy(request(cache_scope=b"a"))
    assert fleet.choose(request(cache_scope=b"b")) != first == fleet.choose(request(cache_scope=b"a"))


def test_affinity_memory_is_bounded():
    fleet = Fleet("prefill", "decode", affinity_blocks=100)
    for number in range(50):
        fleet.choose(request(prompt=[number] * 1000))
    assert sum(len(worker.prefixes) for worker in fleet.workers) == 100


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), max_size=8), max_size=30), st.integers(0, 12))
def test_memory_never_keeps_a_block_without_its_parent(prompts, capacity):
    chains = [list(chain(b"", [block for block in prompt for _ in range(BLOCK_SIZE)])) for prompt in prompts]
    memory = PrefixMemory()
    for keys in chains:
        memory.remember(keys, capacity)
        assert memory.match(keys) == min(len(keys), capacity)
        for other in chains:
            assert memory.match(other) == sum(memory.match([key]) for key in other)
