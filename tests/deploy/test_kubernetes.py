"""The manifests as kustomize renders them, against Kubernetes' schemas and against splitserve itself."""

import base64
import re
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from splitserve.configs.commands import COMMANDS, FIELDS
from splitserve.configs.http import HttpConfig
from splitserve.configs.router import RouterConfig
from splitserve.configs.settings import LinkConfig, WorkerConfig
from splitserve.configs.sources import Sources, variable
from splitserve.router.metrics import WORKER_GAUGES
from splitserve.server import flags

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def objects(program, tmp_path_factory):
    """By kind and name. The secrets come from the manual's own command."""
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "deploy", clone / "deploy", ignore=shutil.ignore_patterns("secrets.env"))
    (command,) = re.findall(r"^\(umask .*?secrets\.env\)$", (ROOT / "docs/deployment.md").read_text(), re.M | re.S)
    subprocess.run(command, shell=True, cwd=clone, check=True)
    rendered = yaml.safe_load_all(subprocess.check_output([program("kustomize"), "build", clone / "deploy"]))
    return {(entry["kind"], entry["metadata"]["name"]): entry for entry in rendered}


def pod(objects, role):
    return objects["Deployment", f"splitserve-{role}"]["spec"]["template"]


def settings(objects, role):
    """What the container's command reads."""
    (container,) = pod(objects, role)["spec"]["containers"]
    plain, secret = container["envFrom"]
    encoded = objects["Secret", secret["secretRef"]["name"]]["data"]
    environment = {name: base64.b64decode(value).decode() for name, value in encoded.items()}
    environment |= objects["ConfigMap", plain["configMapRef"]["name"]]["data"]
    environment |= {entry["name"]: entry["value"] for entry in container.get("env", [])}
    assert environment.keys() <= set(map(variable, FIELDS))
    command, *arguments = container["args"]
    sources = Sources(flags.parse(command, arguments).settings, environment)
    return {section: sources.build(section) for section in COMMANDS[command]}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_meets_its_schema(objects, version):
    assert {"Deployment", "Service", "Secret", "NetworkPolicy", "HorizontalPodAutoscaler"} <= {k for k, _ in objects}
    for entry in objects.values():
        kubernetes_validate.validate(entry, version, strict=True)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_workers_dial_the_routers_before_they_are_ready(objects, role):
    worker, router = settings(objects, role), settings(objects, "router")
    assert worker[WorkerConfig].role == role and worker[LinkConfig].cluster_key == router[LinkConfig].cluster_key
    name, port = worker[WorkerConfig].router[0].removeprefix("tcp://").split(":")
    service = objects["Service", name]["spec"]
    assert service["publishNotReadyAddresses"] and service["clusterIP"] == "None"
    assert service["selector"].items() <= pod(objects, "router")["metadata"]["labels"].items()
    assert router[RouterConfig].listen.endswith(f":{port}")


def test_the_router_has_keys_and_time_to_drain(objects):
    http, spec = settings(objects, "router")[HttpConfig], pod(objects, "router")["spec"]
    pause = int(spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    assert http.api_key and http.admin_key and spec["terminationGracePeriodSeconds"] > pause + http.drain_timeout
    assert spec["enableServiceLinks"] is False


def test_autoscalers_read_metrics_that_routers_export_and_the_adapter_serves(objects):
    (rule,) = yaml.safe_load((ROOT / "deploy/prometheus-adapter.yaml").read_text())["rules"]["external"]
    for role in ("prefill", "decode"):
        for entry in objects["HorizontalPodAutoscaler", f"splitserve-{role}"]["spec"]["metrics"]:
            metric = entry["external"]["metric"]
            assert metric["name"].removeprefix("splitserve_worker_") in WORKER_GAUGES
            assert re.fullmatch(rule["seriesQuery"].split('"')[1], metric["name"])
            assert metric["selector"]["matchLabels"] == {"role": role}
