"""Real splitserve processes, started through the command line, on a free port and in a private runtime folder.

    with Cluster(model, prefill=1, decode=2, flags=["--disaggregate", "always"]) as cluster:
        cluster.complete("Hello", max_tokens=8)
        cluster.role("decode")[0].kill()
        cluster.start_worker("decode")
        cluster.wait_ready()
        cluster.wait_clean()

With no workers it is a router alone, for `FakeWorker(cluster.router_address, cluster.checkpoint)` to join.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import ModelConfig
from splitserve.configs.sources import environment_for, variable
from splitserve.server import flags as grammar

SPLITSERVE = [sys.executable, "-m", "splitserve.server"]
START_SECONDS = 240  # the first worker on a machine compiles the kernels


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, timeout=10, what=None):
    """Returns the first truthy result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if what else condition}"
        time.sleep(0.02)
    return result


def is_running(process):
    """Of a psutil process; one that has exited and awaits its parent does not count."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Process:
    def __init__(self, name, command, environment, folder):
        self.name, self._launch = name, dict(args=command, env=environment)
        descriptor, self._log_path = tempfile.mkstemp(".log", name, folder)
        os.close(descriptor)
        self.start()

    def start(self):
        """Also starts it again, with the same command, after it has ended."""
        with open(self._log_path, "ab") as log:
            self._popen = subprocess.Popen(
                **self._launch, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self.pid, self.ended_by_test = self._popen.pid, False

    @property
    def log(self):
        return Path(self._log_path).read_text()

    @property
    def alive(self):
        return self._popen.poll() is None

    def children(self):
        return psutil.Process(self.pid).children()

    def wait(self, timeout=30):
        """Returns the exit status."""
        self.ended_by_test = True
        return self._popen.wait(timeout)

    def send(self, number):
        self._popen.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.wait()

    def terminate(self):
        self.send(signal.SIGTERM)
        return self.wait()

    def freeze(self):
        self.send(signal.SIGSTOP)

    def thaw(self):
        self.send(signal.SIGCONT)


class Cluster:
    """`flags` are those of `splitserve up`, and each process takes the ones that concern it.

    By default the router and each worker are separate commands that nothing restarts. `supervised` runs one
    `splitserve up` in their place, as `router`; `wait=False` returns without waiting for it.
    """

    def __init__(self, model, prefill=1, decode=1, mixed=0, flags=(), *, supervised=False, wait=True, environment=None):
        self.model, self._flags = str(model), [str(flag) for flag in flags]
        self._counts = dict(prefill=prefill, decode=decode, mixed=mixed)
        self._supervised, self._wait, self._extra_environment = supervised, wait, environment or {}
        self._settings, self._file, _ = grammar.parse("up", self._flags)
        self.port = free_port()
        self.url = f"{'https' if 'ssl_certfile' in self._settings else 'http'}://127.0.0.1:{self.port}"
        self.model_name = self._settings.get("served_model_name", self.model)
        self.processes = []

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="splitserve-"))  # pytest's paths can be too long for a socket
        self.router_address = self._settings.get("listen", f"ipc://{self.folder}/router-{self.port}")
        self.environment = environment_for([], os.environ) | {
            "SPLITSERVE_RUNTIME_DIR": str(self.folder),
            "SPLITSERVE_PORT": str(self.port),
            "SPLITSERVE_KV_CACHE_MEMORY": "256MiB",
            **self._extra_environment,
        }
        key = self._settings.get("admin_key") or self._settings.get("api_key", [None])[0]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, verify=False, trust_env=False)
        try:
            self._start()
        except BaseException as failure:
            self.__exit__(failure)
            raise
        return self

    def __exit__(self, failure, *_):
        for process in self.processes:
            process.kill()
            if failure:
                print(f"--- {process.name} [{process.pid}]\n{process.log[-6000:]}")
        self.http.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self):
        if self._supervised:
            counts = [f"--{role}={count}" for role, count in self._counts.items()]
            self.router = self.spawn("up", [*SPLITSERVE, "up", self.model, *counts, *self._flags])
        else:
            for role, count in self._counts.items():
                for _ in range(count):
                    self.start_worker(role)
            self.router = self.spawn("router", [*SPLITSERVE, "router", self.model], self._variables())
        if self._wait:
            self.wait_ready()

    def _variables(self):
        return {variable(name): ",".join(v) if isinstance(v, list) else str(v) for name, v in self._settings.items()}

    def spawn(self, name, command, environment=None):
        """Starts a splitserve command in the cluster's environment; it is killed at the end."""
        arguments = [*map(str, command), *(["--config", str(self._file)] if self._file else [])]
        self.processes.append(Process(name, arguments, self.environment | (environment or {}), self.folder))
        return self.processes[-1]

    def start_worker(self, role, flags=(), model=None):
        """Does not wait for it. `flags` override the cluster's."""
        router = [] if "--router" in flags else ["--router", self.router_address]
        command = [*SPLITSERVE, "worker", model or self.model, "--role", role, *router, *flags]
        return self.spawn(role, command, self._variables())

    def role(self, name):
        """The live processes that were started in this role."""
        return [process for process in self.processes if process.name == name and process.alive]

    @property
    def checkpoint(self):
        return Checkpoint.open(ModelConfig(model=self.model, max_model_len=self._settings.get("max_model_len")))

    @property
    def listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def workers(self):
        return self.http.get("/workers").raise_for_status().json()["workers"]

    def describe(self, process):
        """A process's entry in /workers, or None."""
        return next((worker for worker in self.workers() if worker["pid"] == process.pid), None)

    def process_of(self, worker):
        """The process behind an entry of /workers."""
        return next(process for process in self.processes if process.pid == worker["pid"])

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_ready(self):
        """Until the router answers and lists every worker that should be alive. Fails if a process exits."""

        def ready():
            for process in self.processes:
                assert process.alive or process.ended_by_test, f"{process.name} exited:\n{process.log}"
            try:
                listed = {worker["pid"] for worker in self.http.get("/workers", timeout=2).json()["workers"]}
            except httpx.TransportError:
                return False
            if self._supervised:
                return len(listed & {child.pid for child in self.router.children()}) == sum(self._counts.values())
            return listed >= {process.pid for role in self._counts for process in self.role(role)}

        wait_for(lambda: ready() or time.sleep(0.1), START_SECONDS, lambda: "the cluster to be ready")

    def wait_clean(self, timeout=5):
        """Until no worker holds a request or a block."""

        def busy():
            return [w for w in self.workers() if w["blocks_in_use"] or w["running"] or w["waiting"]]

        wait_for(lambda: not busy(), timeout, lambda: f"these to be idle: {busy()}")

    def complete(self, prompt, **fields):
        """The body of a successful /v1/completions response."""
        response = self.http.post("/v1/completions", json=dict(model=self.model_name, prompt=prompt, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, prompt, **fields):
        """Yields the events of a streamed /v1/completions response. Closing the generator hangs up."""
        body = dict(model=self.model_name, prompt=prompt, stream=True, **fields)
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))
