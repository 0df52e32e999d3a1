import pytest

from support.cluster import Cluster, free_port


@pytest.fixture(scope="session")
def alone(tiny_model):
    """One uncached mixed worker, linked over TCP. Its answers are the ones that every other cluster must give."""
    key = "the key of this cluster"
    links = ["--listen", f"tcp://127.0.0.1:{free_port()}", "--cluster-key", key]
    with Cluster(tiny_model, 0, 0, 1, [*links, "--no-prefix-caching", "--threads", 1, "--peer-timeout", 2]) as cluster:
        cluster.key = key
        yield cluster
