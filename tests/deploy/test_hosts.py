"""A router and its workers, each on a host of its own."""

from concurrent.futures import ThreadPoolExecutor

from support.cluster import SPLITSERVE, Cluster, wait_for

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
