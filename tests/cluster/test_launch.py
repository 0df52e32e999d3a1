"""`splitserve up` and the scripts, on real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import SPLITSERVE, Cluster, is_running, wait_for

ROOT = Path(__file__).parents[2]
PROMPT = list(range(100, 170))
GREEDY = dict(temperature=0, ignore_eos=True)


def complaint(*arguments):
    """The only error line of a command that fails at start-up."""
    result = subprocess.run([*SPLITSERVE, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    (line,) = [line for line in result.stderr.splitlines() if line and " INFO " not in line]
    assert result.returncode == 1
    return line


def test_a_port_in_use_is_found_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in complaint("up", "/no/such/model", "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max-model-len 5000", "context of 2048"),
        ("--listen tcp://127.0.0.1:1", "SPLITSERVE_CLUSTER_KEY"),
        (f"--ssl-certfile {ROOT}/LICENSE", "not a certificate"),
        ("--kv-cache-memory 900TiB", "--kv-cache-memory"),
    ],
)
def test_a_start_up_error_is_one_line(tiny_model, flags, expected):
    assert expected in complaint("up", tiny_model, "--port", 0, *flags.split())


def test_an_unknown_or_unsupported_model_is_one_line(tiny_model, tmp_path):
    assert "neither a folder nor a model" in complaint("up", "/no/such/model", "--port", 0)
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "t5", "architectures": ["T5Model"]}))
    assert "t5" in complaint("up", tmp_path, "--port", 0, "--mixed", 1).lower()


def test_up_hides_secrets_restarts_a_worker_and_drains(tiny_model):
    flags = ["--api-key", "hunter2", "--cluster-key", "hunter2 hunter2 hunter2", "--disaggregate", "always"]
    with Cluster(tiny_model, flags=flags, supervised=True) as cluster:
        wait_for(lambda: f"curl {cluster.url}/v1/chat/completions" in cluster.router.log)
        children = cluster.router.children()
        assert "hunter2" not in cluster.router.log + str([child.cmdline() for child in children])
        expected = cluster.complete(PROMPT, max_tokens=8, **GREEDY)["choices"]
        decode = wait_for(lambda: next((worker for worker in cluster.workers() if worker["kv_bytes_received"]), None))
        os.kill(decode["pid"], signal.SIGKILL)
        assert cluster.complete(PROMPT, max_tokens=8, **GREEDY)["choices"] == expected
        wait_for(lambda: "restarting it" in cluster.router.log)
        cluster.wait_ready()
        assert sorted(worker["role"] for worker in cluster.workers()) == ["decode", "prefill"]

        children = cluster.router.children()
        events = cluster.stream(PROMPT, max_tokens=500, **GREEDY)
        next(events)
        cluster.router.send(signal.SIGTERM)
        assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
        assert cluster.router.wait() == 0
        assert not any(map(is_running, children)) and "Traceback" not in cluster.router.log


@pytest.mark.parametrize("ready", [False, True], ids=["loading", "ready"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_workers_end_with_the_launcher(tiny_model, number, ready):
    with Cluster(tiny_model, 0, 0, 1, supervised=True, wait=ready) as cluster:
        children = wait_for(cluster.router.children, 60)
        cluster.router.send(number)
        cluster.router.wait()
        wait_for(lambda: not any(map(is_running, children)))
        assert "Traceback" not in cluster.router.log


@pytest.fixture
def clone(tmp_path):
    """The scripts beside a .venv whose pip only notes that it ran, and links to the command under test."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    command = Path(sys.executable).with_name("splitserve")
    python.write_text(
        f'#!/bin/sh\n[ "$3" = install ] || exit 0\necho >>installs; sleep 0.5; ln -sf {command} .venv/bin\n'
    )
    python.chmod(0o755)
    return tmp_path


def test_the_three_scripts_started_at_once_install_once_and_serve(tiny_model, clone):
    environment = {"SPLITSERVE_MODEL": str(tiny_model), "SPLITSERVE_DISAGGREGATE": "always", "PYTHON": sys.executable}
    with Cluster(tiny_model, 0, 0, wait=False, environment=environment) as cluster:
        cluster.router.kill()
        for name, script in (("prefill", "run_p.sh"), ("decode", "run_d.sh"), ("router", "run_router.sh")):
            cluster.spawn(name, [clone / "scripts" / script])
        cluster.wait_ready()
        assert cluster.complete(PROMPT, max_tokens=4, **GREEDY)["usage"]["completion_tokens"] == 4
        wait_for(lambda: cluster.describe(cluster.role("prefill")[0])["kv_bytes_sent"])
        assert (clone / "installs").read_text() == "\n"

    def installs_after_serve():
        subprocess.run([clone / "scripts/serve.sh", "--help"], env=cluster.environment, check=True, capture_output=True)
        return (clone / "installs").read_text().count("\n")

    assert installs_after_serve() == 1
    (clone / "constraints.txt").write_text("changed")
    assert installs_after_serve() == 2
