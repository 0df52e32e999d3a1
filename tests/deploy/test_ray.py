"""`splitserve up --ray` on a real Ray cluster."""

import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from splitserve.configs.settings import EngineConfig
from splitserve.server.launch.on_ray import anchored
from support.cluster import SPLITSERVE, START_SECONDS, Cluster, Process, free_port, is_running, wait_for

# Even with both turned off, Ray starts the dashboard's process, which probes for a cloud and reports to Ray's makers.
RAY_WITHOUT_DASHBOARD = """
import ray._private.node, ray.scripts.scripts
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray.scripts.scripts.main()
"""


@pytest.fixture
def ray(network, monkeypatch):
    """A node on a host that nothing else can reach, and the folder of all that Ray writes."""
    host, folder = network.host(), Path(tempfile.mkdtemp(prefix="ray-"))  # pytest's can be too long for a socket
    monkeypatch.setenv("RAY_TMPDIR", str(folder))
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or Ray looks for a route to a public address
    flags = ["--head", "--block", f"--node-ip-address={host.ipv4}", "--include-dashboard=false", "--no-monitor"]
    flags += ["--num-cpus=2", "--num-gpus=0", "--object-store-memory=80000000"]
    node = Process("ray", host.command(sys.executable, "-c", RAY_WITHOUT_DASHBOARD, "start", *flags), None, folder)
    try:
        wait_for(lambda: "Ray runtime started" in node.log or not node.alive, 120)
        assert node.alive, node.log
        yield host, folder
    finally:
        descendants = psutil.Process(node.pid).children(recursive=True) if node.alive else []
        for process in (*descendants, node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(folder, ignore_errors=True)


def workers_of(cluster):
    processes = {entry["role"]: psutil.Process(entry["pid"]) for entry in cluster.workers()}
    return processes["prefill"], processes["decode"]


def test_killed_workers_come_back_and_no_request_is_lost(tiny_model, ray, questions):
    head, folder = ray
    flags = ["--ray", f"{head.ipv4}:6379", "--disaggregate", "always", "--threads", 1, "--peer-timeout", 30]
    flags += ["--failover-grace", START_SECONDS]
    with head.entered(), Cluster(tiny_model, flags=flags, supervised=True, wait=False) as cluster:
        wait_for(lambda: "is ready at" in cluster.router.log or not cluster.router.alive, START_SECONDS)
        assert [entry["kv_address"].rpartition(":")[0] for entry in cluster.workers()] == [f"tcp://{head.ipv4}"] * 2
        assert questions.ask(cluster, 0) == questions.answers[0]
        wait_for(lambda: cluster.metric("splitserve_worker_kv_bytes_received_total"))

        # A worker's process dies with a request in hand, and so does the actor of the only other one.
        prefill, decode = workers_of(cluster)
        actor = prefill.parent()
        with ThreadPoolExecutor() as pool:
            decode.suspend()
            answer = pool.submit(questions.ask, cluster, 1)
            wait_for(lambda: cluster.metric("splitserve_active_requests"))
            actor.kill()
            decode.kill()
            assert answer.result() == questions.answers[1]
        assert cluster.metric("splitserve_failovers_total") >= 1
        wait_for(lambda: len(cluster.workers()) == 2 or time.sleep(0.2), START_SECONDS)
        workers = workers_of(cluster)
        assert workers[0].parent() != actor and not is_running(prefill)
        assert questions.ask(cluster, 2) == questions.answers[2]

        key = workers[0].environ()["SPLITSERVE_CLUSTER_KEY"]
        assert key not in str([process.info for process in psutil.process_iter(["cmdline"])]) + cluster.router.log
        assert key not in str(workers[0].parent().environ())
        assert not [path for path in folder.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]

        assert cluster.router.terminate() == 0
        wait_for(lambda: not any(map(is_running, workers)), 30)


def test_a_draft_model_is_found_from_any_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()
    for given, passed in [("small", str(tmp_path / "small")), ("owner/name", "owner/name"), (None, None)]:
        assert anchored(EngineConfig(draft_model=given), "draft_model").draft_model == passed


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--ray ray://127.0.0.1:1", "--ray: "),
        ("--ray 127.0.0.1:{vacant}", "cannot join the Ray cluster at 127.0.0.1:"),
        ("--ray 127.0.0.1:{vacant} --listen ipc:///tmp/router", "must be a tcp:// address"),
    ],
)
def test_a_mistake_is_one_line(tiny_model, flags, expected):
    arguments = [*SPLITSERVE, "up", tiny_model, "--port=0", *flags.format(vacant=free_port()).split()]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 1 and expected in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
