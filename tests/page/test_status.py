"""What the page reads, the terminal commands that read the same, and the Grafana dashboard."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import tomllib
import unicodedata
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from splitserve.configs.commands import COMMANDS, FIELDS
from splitserve.configs.sources import flag
from splitserve.router.job import Job
from splitserve.router.stream import Stream
from splitserve.router.timeline import KEPT_TIMELINES, Timelines
from splitserve.server import flags
from splitserve.server.cli import main
from splitserve.server.page import FILES
from splitserve.server.terminal.remote import inert
from support.checkpoints import SMALL_MODEL
from support.cluster import SPLITSERVE, free_port, wait_for
from support.routing import request

ROOT = Path(__file__).parents[2]


def test_the_page_needs_no_key_and_is_packaged(cluster):
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    with httpx.Client(base_url=cluster.url, trust_env=False) as stranger:
        for path, file in FILES.items():
            response = stranger.get(path)
            assert response.content == file.read_bytes()
            assert "default-src 'none'" in response.headers["content-security-policy"]
            assert any(file.match(pattern) for pattern in packaged["splitserve.server.page"])
        for path in ("/status", "/timelines/x", "/page/__init__.py", "/page/"):
            assert stranger.get(path).status_code == 401


def test_a_timeline_is_its_own_tenants_alone(cluster):
    def call(key, method, path, **options):
        headers = {"authorization": f"Bearer {key}", "x-request-id": "same"}
        return cluster.http.request(method, path, headers=headers, **options)

    call("alice", "POST", "/v1/completions", json={"prompt": [9] * 40, "max_tokens": 3, "n": 2})
    assert call("bob", "GET", "/timelines/same").json()["error"]["code"] == "request_not_found"
    call("bob", "POST", "/v1/completions", json={"prompt": [9] * 50})
    call("alice", "POST", "/v1/completions", json={"prompt": [9] * 60, "cache_salt": "pepper"})
    assert call("bob", "GET", "/timelines/same").json()["prompt_tokens"] == 50
    assert call("alice", "GET", "/timelines/same?cache_salt=pepper").json()["prompt_tokens"] == 60

    timeline = call("alice", "GET", "/timelines/same").json()
    seconds = timeline.pop("seconds")
    assert timeline == dict(outcome="length", prompt_tokens=40, cached_tokens=16, generated_tokens=3, failovers=0)
    assert (seconds["transfer"], seconds["prefill"]) == pytest.approx((0.03, 0.02))
    assert seconds["queue"] >= 0.01 and seconds["decode"] > 0


def test_only_the_latest_timelines_are_kept():
    timelines = Timelines()
    for number in range(KEPT_TIMELINES + 1):
        timelines.record(Job(request(cache_scope=b"%d" % number), Stream(), 0, 0.0), "aborted", 1.0)
    assert timelines.find(b"0", "test") is None
    assert timelines.find(b"1", "test").seconds == {}  # no worker said where its time went


def test_the_summary_agrees_with_the_metrics(cluster):
    cluster.complete([9] * 40)
    totals = cluster.http.get("/status").json()["totals"]
    assert totals["generated_tokens"] == cluster.metric("splitserve_generated_tokens_total") > 0
    assert totals["prompt_tokens"] == cluster.metric("splitserve_prompt_tokens_total")
    assert totals["cached_tokens"] == cluster.metric("splitserve_cached_prompt_tokens_total")
    for ours, theirs in (("first_token", "time_to_first_token"), ("inter_token", "inter_token")):
        count, seconds = (cluster.metric(f"splitserve_{theirs}_seconds_{part}") for part in ("count", "sum"))
        assert totals[ours] == {"count": count, "seconds": seconds}


def test_the_dashboard_names_only_real_metrics_and_labels(cluster):
    cluster.complete("Hello")
    cluster.http.post("/v1/completions", json={"prompt": "Hello", "n": 0})
    families = text_string_to_metric_families(cluster.http.get("/metrics").text)
    real = {sample.name: {"job", *sample.labels} for family in families for sample in family.samples}  # a scrape's job
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", [])]
    queries = [" ".join([target["expr"], *re.findall("{{(.*?)}}", target["legendFormat"])]) for target in targets]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    assert len(queries) > 20
    for query in queries:
        # What is left without strings, variables, functions and their `by` is a metric or a label.
        words = set(re.findall(r"[a-z_]\w*", re.sub(r'".*?"|\$\w+|\w+( by )?\(', " ", query)))
        metrics = words & set(real)
        assert metrics, query
        for metric in metrics:
            assert words - metrics <= real[metric], query


# The terminal.


def run(cluster, capsys, command, *arguments, key="alice"):
    status = main([command, "--url", cluster.url, *(["--api-key", key] if key else []), *arguments])
    return status, *capsys.readouterr()


def test_status_lists_the_workers_and_fails_when_none_is_ready(cluster, capsys):
    status, out, _ = run(cluster, capsys, "status")
    assert status == 0 and f"{SMALL_MODEL} at {cluster.url}: ready" in out
    assert re.search(f"decode +{cluster.worker.id}", out)
    cluster.worker.draining = True
    wait_for(lambda: cluster.http.get("/health").is_error)
    status, out, _ = run(cluster, capsys, "status")
    cluster.worker.draining = False
    wait_for(lambda: cluster.http.get("/health").is_success)
    assert status == 1 and "no worker is ready" in out and "draining" in out


def test_chat_passes_its_flags_and_prints_nothing_that_a_terminal_obeys(cluster, capsys):
    cluster.worker.text = "[red]é\u2028한\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e\tend\n."
    options = ["--system", "Be brief.", "--temperature", "0", "--seed", "7", "--max-tokens", "99"]
    shown = "[red]é\u2028한" + r"\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e" + "\tend\n.\n"
    assert run(cluster, capsys, "chat", "Hello?", *options) == (0, shown, "")
    sent = cluster.worker.submits[-1].request
    assert (sent.sampling.temperature, sent.sampling.seed, sent.max_tokens) == (0, 7, 99)
    assert re.search("Be brief.*Hello", cluster.worker.last_prompt, re.DOTALL)


def test_no_control_character_survives_and_all_other_text_does():
    characters = [chr(point) for point in range(0x10000)]
    controls = {character for character in characters if unicodedata.category(character) == "Cc"}
    assert controls & set(inert("".join(characters))) == {"\t", "\n"}
    printable = "".join(filter(str.isprintable, characters)) + "👩\u200d🔬"
    assert inert(printable) == printable


@pytest.mark.parametrize(
    ("arguments", "key", "expected"),
    [
        (["status"], None, "needs an API key"),
        (["chat", "Hi"], "hunter2", "refused the API key"),
        (["status"], "hunter2\r", "control character"),
        (["status", "--url", "http://127.0.0.1:{unused}"], "alice", "cannot reach"),
        (["status", "--url", "{url}/elsewhere"], "alice", "answered 404"),
        (["status", "--url", "localhost:8000"], "alice", "--url takes http://HOST:PORT"),
        (["status", "--url", "http://localhost:port"], "alice", "--url: "),
        (["chat", "Hi", "--temperature", "-1"], "alice", "temperature"),
        (["chat", " "], "alice", "the message is empty"),
        (["chat", "caf\udce9"], "alice", "wrong encoding"),
    ],
)
def test_a_failure_is_one_clear_line(arguments, key, expected, cluster, capsys, monkeypatch):
    monkeypatch.delenv("SPLITSERVE_API_KEY", raising=False)
    arguments = [argument.format(url=cluster.url, unused=free_port()) for argument in arguments]
    status, out, err = run(cluster, capsys, *arguments, key=key)
    (line,) = err.splitlines()
    assert (status, out) == (1, "") and expected in line and "hunter2" not in line


def test_a_pipe_finds_the_server_by_its_variables_and_loads_no_heavy_library(cluster):
    command = [sys.executable, "-X", "importtime", *SPLITSERVE[1:], "chat", "Where?"]
    environment = cluster.environment | {"SPLITSERVE_API_KEY": "bob,alice"}
    done = subprocess.run(command, input="\ufeffCafé?".encode(), env=environment, capture_output=True, check=True)
    assert done.stdout == b"Paris is the capital.\n"
    assert "user\nCafé?\n\nWhere?" in cluster.worker.last_prompt
    imported = set(re.findall(r"\| +(\w+)", done.stderr.decode()))
    assert "httpx" in imported and not imported & {"torch", "transformers", "fastapi", "numba"}


def test_a_conversation_on_a_terminal(cluster):
    worker, (screen, terminal) = cluster.worker, pty.openpty()
    command = [*SPLITSERVE, "chat", "--api-key", "alice"]
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's child would ignore it
    chat = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=cluster.environment)
    signal.signal(signal.SIGINT, inherited)

    def see(pattern, typed=""):
        os.write(screen, typed.encode())
        seen = b""
        while not re.search(pattern.encode(), seen, re.DOTALL):
            assert select.select([screen], [], [], 30)[0], seen
            seen += os.read(screen, 4096)

    try:
        see("Ctrl-D.*> ")
        see("the capital.*transfer 30 ms, prefill 20 ms.*; 16 of.*> ", "France?\n")
        worker.hold_at = 2
        see("Paris is", "Again?\n")
        assert re.search("France.*the capital.*Again", worker.last_prompt, re.DOTALL)
        chat.send_signal(signal.SIGINT)
        see("stopped.*> ")
        wait_for(lambda: not worker.live)
        see("Paris is", "Once more?\n")
        worker.give_up("Out of \x1b[2J luck")
        see(r"Out of \\x1b\[2J luck.*> ")
        worker.hold_at = None
        see("> ", "/new\n")
        see("generated.*> ", "Afresh?\n")
        assert "France" not in worker.last_prompt
        os.write(screen, b"\x04")
        assert chat.wait(30) == 0
    finally:
        chat.kill()
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize("command", [command for command in flags.PURPOSES if command != "bench"])
def test_help_is_short_and_help_all_is_whole(command, capsys, monkeypatch):
    def shown(option):
        with pytest.raises(SystemExit):
            main([command, option])
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    assert len(shown("--help").splitlines()) <= 50
    if command in COMMANDS:
        names = {name for section in COMMANDS[command] for name in section.model_fields} - {"model"}
        assert set(map(flag, names)) <= set(re.findall(r"--[\w-]+", shown("--help-all")))


def test_the_common_flags_exist():
    assert set(FIELDS) >= flags.COMMON
