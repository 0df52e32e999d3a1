import pytest

from splitserve.configs.errors import StartupError
from splitserve.configs.settings import LinkConfig
from support.cluster import free_port
from support.routing import Rig, asynchronous, read_tokens, request, until


@pytest.mark.parametrize(
    ("field", "value", "owner"),
    [
        ("config", "other", "the router"),
        ("tokenizer", "other", "the router"),
        ("block_size", 32, "the router"),
        ("weights", "other", "worker"),
        ("dtype", "float16", "worker"),
        ("kv_format", "other", "worker"),
    ],
)
@asynchronous
async def test_a_mismatched_worker_is_refused_by_field(field, value, owner):
    async with Rig() as rig:
        await rig.join()
        stranger = rig.start(**{field: value})
        await until(lambda: stranger.refusal)
        assert field in stranger.refusal and owner in stranger.refusal
        assert len(rig.router.workers) == 1


@asynchronous
async def test_other_arithmetic_is_allowed_and_said(caplog):
    async with Rig() as rig:
        await rig.join(arithmetic="avx2")
        assert rig.router.workers.same_arithmetic
        await rig.join(arithmetic="neon")
        assert not rig.router.workers.same_arithmetic
        assert "differ in arithmetic (avx2, neon)" in caplog.text


@asynchronous
async def test_the_context_is_the_least_of_the_routers_and_its_workers():
    async with Rig() as rig:
        await rig.join(max_model_len=10**6)
        assert rig.router.max_model_len == 8192
        small = await rig.join(max_model_len=100)
        assert rig.router.max_model_len == 100
        for _ in range(3):
            await read_tokens(rig.router.submit([request(prompt=range(200))]))
        assert small.submits == []
        small.kill()
        await until(lambda: rig.router.max_model_len == 8192)


@asynchronous
async def test_a_second_router_does_not_take_a_live_ones_socket():
    async with Rig() as rig:
        with pytest.raises(StartupError, match="another router"):
            await Rig(listen=rig.router.address).__aenter__()
        await rig.join()


@asynchronous
async def test_tcp_admits_only_workers_that_hold_the_cluster_key():
    address = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(StartupError, match="SPLITSERVE_CLUSTER_KEY"):
        await Rig(listen=address).__aenter__()
    async with Rig(listen=address, link=LinkConfig(cluster_key="the key of this cluster")) as rig:
        stranger = rig.start(link=LinkConfig(cluster_key="the key of another cluster"))
        member = await rig.join(step_seconds=0.05)
        assert len(await read_tokens(rig.router.submit([request()]))) == 8
        assert [worker.info.id for worker in rig.router.workers] == [member.id]
        assert not stranger.joined.is_set()
