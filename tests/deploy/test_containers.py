"""The Dockerfile and the compose files, as far as they can be checked without a container engine."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from numba.core.caching import UserProvidedCacheLocator

from splitserve.configs.folders import cache_folder
from splitserve.kernels.cpu.compiler import source_digest
from support.cluster import Cluster

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def compose(program):
    def config(*files, **environment):
        command = [program("docker-compose"), "--env-file", os.devnull, *(f"--file={ROOT / file}" for file in files)]
        return json.loads(subprocess.check_output([*command, "config", "--format=json"], env=environment))["services"]

    return config


def instructions(name, *stages):
    """The arguments of each such instruction in these stages of the Dockerfile."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    bodies = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", text, re.MULTILINE | re.DOTALL))
    return [found for stage in stages for found in re.findall(rf"^{name} (.*)", bodies[stage], re.MULTILINE)]


class Image:
    """The cpu target with its folders under `root`, in a venv that borrows the tests' own dependencies."""

    def __init__(self, root):
        self.root = root
        venv.create(root / "python", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": root / "python"}))
        # A folder that is named in a .pth file has its own left unread, so the editable install stays hidden.
        (self.packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        pip = root / "python/bin/pip"
        pip.write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        pip.chmod(0o755)
        pairs = [pair for line in instructions("ENV", "python", "base", "cpu") for pair in shlex.split(line)]
        self.environment = dict(self.moved(pair).split("=") for pair in pairs)
        self.environment["PATH"] = f"{root}/python/bin:{os.environ['PATH']}"
        self.entrypoint = json.loads(*instructions("ENTRYPOINT", "base"))
        self._copy_context()
        self._run_steps()
        self._borrow_compiled_kernels()

    def moved(self, text):
        return re.sub(r"(?<![\w/])/(?=(src|wheels|cache|keys|tmp/splitserve)\b)", f"{self.root}/", text)

    def _copy_context(self):
        for folder in ("src", "keys"):
            (self.root / folder).mkdir(parents=True)
        for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, self.root / "src" / name)

    def _run_steps(self):
        # With no index, pip passes only if the borrowed dependencies meet the requirements and the constraints.
        offline = dict(PIP_NO_INDEX="1", PIP_NO_BUILD_ISOLATION="0", PIP_CONFIG_FILE=os.devnull, TORCH_INDEX="unused")
        for step in instructions("RUN", "requirements", "wheel", "cpu"):
            command = self.moved(re.sub(r"^--mount=\S+", "", step))
            subprocess.run(command, shell=True, check=True, cwd=self.root / "src", env=self.environment | offline)
        shutil.rmtree(self.root / "src")

    def _borrow_compiled_kernels(self):
        """Only saves time. Numba files what it compiles under the source's path, and checks it by content."""
        ours, installed = (
            UserProvidedCacheLocator.get_suitable_cache_subpath(str(package / "kernels/cpu/compiler.py"))
            for package in (ROOT, self.packages / "splitserve")
        )
        for compiled in (cache_folder() / "kernels").glob(f"{source_digest()}-*/{ours}"):
            shutil.copytree(compiled, self.root / "cache/splitserve/kernels" / compiled.parent.name / installed)


def test_the_dockerfile_passes_its_linter(program):
    offline = ["--slow-checks=off", "--no-config"]
    rules = ["--fail-level=warning", "--ignore=tally/no-unreachable-stages"]  # cuda is a target of its own
    subprocess.run([program("tally"), "lint", *offline, *rules, "--context=.", "Dockerfile"], cwd=ROOT, check=True)
    assert instructions("USER", "cpu", "cuda") == ["10001:10001"] * 2


@pytest.mark.parametrize(
    ("files", "target"), [(["compose.yaml"], "cpu"), (["compose.yaml", "compose.gpu.yaml"], "cuda")]
)
def test_compose_builds_one_image_and_publishes_only_http_on_loopback(compose, files, target):
    services = compose(*files)
    assert [service["build"]["target"] for service in services.values() if "build" in service] == [target]
    assert {service["image"] for service in services.values()} == {f"splitserve:{target}"}
    ports = [(name, port["host_ip"], port["target"]) for name in services for port in services[name].get("ports", [])]
    assert ports == [("router", "127.0.0.1", 8000)]
    assert not any("container_name" in service for service in services.values()), "--scale would refuse"


def test_each_compose_service_runs_from_the_wheel(compose, network, tiny_model, questions, tmp_path):
    services, image = compose("compose.yaml", SPLITSERVE_MODEL=str(tiny_model)), Image(tmp_path)
    folders = [ROOT / name for name in ("configs", "engine", "kernels", "router", "server")]
    sources = [path.relative_to(ROOT) for folder in folders for path in folder.rglob("*.*") if path.suffix != ".pyc"]
    assert [path for path in sources if not (image.packages / "splitserve" / path).exists()] == []

    def launch(name):
        service = services[name]
        words = [*(service.get("entrypoint") or image.entrypoint), *service["command"]]
        given = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        return [image.moved(word) for word in words], image.environment | given

    def healthy(name):
        check = services[name].get("healthcheck", {}).get("test")
        words = ["sh", "-c", check[1]] if check else json.loads(instructions("HEALTHCHECK", "base")[0].split("CMD")[1])
        return subprocess.run(map(image.moved, words), env=launch(name)[1], capture_output=True).returncode == 0

    def make_key():
        command, environment = launch("key")
        subprocess.run(command, env=environment, check=True)
        return (tmp_path / "keys/cluster.yaml").read_text()

    assert make_key() == make_key() and (tmp_path / "keys/cluster.yaml").stat().st_mode & 0o077 == 0
    hosts = {name: network.host() for name in ("router", "prefill", "decode")}
    network.publish(**{name: [host.ipv4] for name, host in hosts.items()})
    with hosts["router"].entered(), Services(tiny_model, hosts["router"]) as cluster:
        assert not healthy("router") and not healthy("decode")
        for name, host in hosts.items():
            command, environment = launch(name)
            cluster.spawn(name, host.command("env", "-i", *(f"{k}={v}" for k, v in environment.items()), *command))
        cluster.wait_ready()
        assert questions.ask(cluster, 0) == questions.answers[0]
        assert healthy("router") and healthy("decode")


class Services(Cluster):
    """Starts nothing of its own, and calls the port that compose publishes, at the router's own address."""

    def __init__(self, model, host):
        super().__init__(model)
        self.url = f"http://{host.ipv4}:8000"

    def _start(self):
        pass
