"""A router and its workers, each on a host of its own."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from splitserve.configs.errors import StartupError
from splitserve.engine.protocol.addresses import look_up
from splitserve.engine.routers import LOOK_UP_SECONDS
from support.cluster import SPLITSERVE, START_SECONDS, Cluster, wait_for

ROLES = ("prefill", "decode")
SETTINGS = dict(
    SPLITSERVE_CLUSTER_KEY="the key of this cluster",
    SPLITSERVE_DISAGGREGATE="always",
    SPLITSERVE_THREADS="1",
    SPLITSERVE_PEER_TIMEOUT="3",
)


def router(model, listen):
    return Cluster(model, 0, 0, flags=["--listen", listen], wait=False, environment=SETTINGS)


def start_worker(cluster, host, role, *flags):
    return cluster.spawn(role, host.command(*SPLITSERVE, "worker", cluster.model, "--role", role, *flags))


def test_three_hosts_answer_as_one_and_survive_a_partition_of_prefill(tiny_model, network, questions):
    front, prefill_host, decode_host = network.host(), network.host(), network.host()
    with front.entered(), router(tiny_model, "tcp://0.0.0.0:5555") as cluster, ThreadPoolExecutor() as pool:
        prefill = start_worker(cluster, prefill_host, "prefill", "--router", f"tcp://{front.ipv4}:5555")
        decode = start_worker(cluster, decode_host, "decode", "--router", f"tcp://{front.ipv4}:5555")
        cluster.wait_ready()
        assert cluster.describe(prefill)["kv_address"].startswith(f"tcp://{prefill_host.ipv4}:")
        assert questions.ask(cluster, 0) == questions.answers[0]
        received = wait_for(lambda: cluster.describe(decode)["kv_bytes_received"])

        prefill_host.cut()  # the router does not know yet, so it names prefill as these requests' source
        assert list(pool.map(lambda number: questions.ask(cluster, number), (1, 2))) == questions.answers[1:3]
        wait_for(lambda: cluster.describe(decode)["transfers_failed"] and not cluster.describe(prefill))
        assert cluster.describe(decode)["kv_bytes_received"] == received

        prefill_host.mend()
        cluster.wait_ready()
        assert questions.ask(cluster, 3) == questions.answers[3]
        wait_for(lambda: cluster.describe(decode)["kv_bytes_received"] == 2 * received)
        cluster.wait_clean()


def test_workers_follow_a_name_to_every_router_on_ipv6(tiny_model, network, questions):
    first_host, second_host, workers_host = network.host(), network.host(), network.host()
    second_alias = second_host.add_ipv6("2001:db8::99")
    with ExitStack() as stack:
        with second_host.entered():
            second = stack.enter_context(router(tiny_model, "tcp://[::]:5555"))
        with first_host.entered():
            first = stack.enter_context(router(tiny_model, "tcp://[::]:5555"))
            prefill, decode = (
                start_worker(first, workers_host, role, "--router", "tcp://routers:5555") for role in ROLES
            )
            wait_for(lambda: "to resolve" in prefill.log, START_SECONDS)
            network.publish(routers=[first_host.ipv6])
            first.wait_ready()
            assert first.describe(prefill)["kv_address"].startswith(f"tcp://[{workers_host.ipv6}]:")

        network.publish(routers=[first_host.ipv6, second_host.ipv6, second_alias])
        with second_host.entered():
            second.wait_ready()
            wait_for(lambda: len(second.workers()) == 2, 30)
            assert questions.ask(second, 0) == questions.answers[0]
            wait_for(lambda: second.describe(decode)["kv_bytes_received"])

        network.publish(routers=[second_host.ipv6, second_alias])
        time.sleep(LOOK_UP_SECONDS + 1)
        with first_host.entered():
            assert questions.ask(first, 1) == questions.answers[1]
        assert second.router.log.count("joined from") == 2, "a worker joins once, though it has two addresses to dial"


@pytest.mark.parametrize("address", ["tcp://host", "tcp://:1", "tcp://host:port", "tcp://[::1:1", "tcp://a..b:1"])
def test_a_malformed_address_is_named(address):
    with pytest.raises(StartupError, match="is not an address like"):
        look_up(address)
