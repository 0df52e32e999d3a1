import runpy
from pathlib import Path

import pytest

from splitserve.configs.commands import COMMANDS, FIELDS, TITLES
from splitserve.configs.http import HttpConfig
from splitserve.configs.launch import LaunchConfig
from splitserve.configs.settings import EngineConfig, LinkConfig, ModelConfig
from splitserve.configs.sources import Sources, environment_for
from splitserve.server import flags
from splitserve.server.cli import main
from splitserve.server.launch.devices import share_out, visible_gpus

ROOT = Path(__file__).parents[2]


def sources(command, *arguments, **environment):
    parsed = flags.parse(command, [str(argument) for argument in arguments])
    return Sources(parsed.settings, environment, parsed.file)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    file = tmp_path / "all.yaml"
    file.write_bytes("\ufeffmodel: café\r\n\r\nport: 1\r\nhost: a\r\ndrain-timeout: 1\r\napi_key: one\r\n".encode())
    given = sources("up", "--config", file, "--port", 3, SPLITSERVE_PORT="2", SPLITSERVE_HOST="b")
    assert given.build(HttpConfig) == HttpConfig(port=3, host="b", drain_timeout=1, api_key=["one"])
    assert given.build(ModelConfig).model == "café"
    assert sources("up", "--port", 3, "other", "--config", file).build(ModelConfig).model == "other"


def test_a_value_in_the_file_means_what_it_would_as_a_flag(tmp_path):
    file = tmp_path / "all.yaml"
    file.write_text("speculate: off\nprefix_caching: no\nthreads: null\napi_key: [0123, 1:30]\nmodel: 3.10\n")
    given = sources("up", "--config", file)
    assert given.build(EngineConfig) == EngineConfig(speculate="off", prefix_caching=False)
    assert given.build(HttpConfig) == HttpConfig(api_key=["0123", "1:30"])
    assert given.build(ModelConfig).model == "3.10"


def test_lists_switches_and_sizes():
    given = sources("up", "--api-key", "a", "--api-key=b", "--no-prefix-caching", "--kv-cache-memory", "2GiB")
    assert given.build(EngineConfig) == EngineConfig(prefix_caching=False, kv_cache_memory=2 << 30)
    assert given.build(HttpConfig) == sources("up", SPLITSERVE_API_KEY="a, b").build(HttpConfig)
    assert len(given.build(HttpConfig).api_key) == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_one_file_serves_every_command(command, tmp_path):
    file = tmp_path / "all.yaml"
    file.write_text("port: 9\nmixed: 2\nrole: decode\ndtype: float32\nmax_model_len: 99\n")
    given = sources(command, "--config", file)
    assert given.build(ModelConfig).max_model_len == 99
    assert all(given.build(section) for section in COMMANDS[command])


def test_a_child_reads_back_exactly_the_settings_that_it_was_given():
    sections = [
        EngineConfig(prefix_caching=False, kv_cache_memory=12345, gpu_memory_utilization=0.3),
        LinkConfig(cluster_key="a, very secret key"),
    ]
    environment = environment_for(sections, {"SPLITSERVE_API_KEY": "k", "SPLITSERVE_THREADS": "9", "HOME": "/h"})
    assert [Sources({}, environment).build(type(section)) for section in sections] == sections
    assert environment["HOME"] == "/h" and "SPLITSERVE_API_KEY" not in environment


@pytest.mark.parametrize(
    ("counts", "roles"),
    [
        ({}, "prefill decode"),
        (dict(mixed=2), "mixed mixed"),
        (dict(decode=2), "prefill decode decode"),
        (dict(prefill=0), "decode"),
        (dict(prefill=1, mixed=1), "prefill mixed"),
    ],
)
def test_worker_counts(counts, roles):
    assert LaunchConfig(**counts).roles == roles.split()


def test_workers_spread_over_gpus_and_divide_a_shared_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    shares = share_out(EngineConfig(gpu_memory_utilization=0.8), 3, visible_gpus())
    assert [(share.gpu, share.engine.gpu_memory_utilization) for share in shares] == [
        ("3", 0.4),
        ("5", 0.8),
        ("3", 0.4),
    ]


@pytest.mark.parametrize(
    ("arguments", "file", "expected"),
    [
        ("serve", None, "unknown command serve"),
        ("up --max-model-length 9", None, "did you mean --max-model-len?"),
        ("up --no-prefix-cache", None, "did you mean --no-prefix-caching?"),
        ("router --dtype float32", None, "--dtype is a flag of `splitserve up`"),
        ("up --port", None, "--port: expected one argument"),
        ("up --port eighty", None, "--port: Input should be a valid integer"),
        ("worker --role both", None, "--role: Input should be 'prefill', 'decode' or 'mixed'"),
        ("up --prefill 0 --decode 0", None, "are all 0"),
        ("up model --api-key a hunter2", None, "repeat a flag"),
        ("up --api-key=", None, "--api-key: "),
        ("up --cluster-key hunter2", None, "--cluster-key: "),
        ("up --config /no/such.yaml", None, "cannot read /no/such.yaml"),
        ("up", "prot: 1", "unknown key prot; did you mean port?"),
        ("up", "port: 1e9", "settings.yaml: port: "),
        ("up", "api_key: hunter2\napi-key: b", "api-key is given twice"),
        ("up", "api_key:", "settings.yaml: api_key: "),
        ("up", "- port", "must hold lines like"),
        ("up", "api_key: [hunter2", "is not valid YAML"),
    ],
)
def test_a_mistake_is_one_line_that_shows_no_secret(arguments, file, expected, tmp_path, capsys):
    if file:
        (tmp_path / "settings.yaml").write_text(file)
        arguments += f" --config {tmp_path}/settings.yaml"
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line and "hunter2" not in line


def test_each_setting_is_declared_once_and_described():
    assert len(FIELDS) == sum(len(section.model_fields) for section in TITLES)
    assert all(field.description for field in FIELDS.values())


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/settings_doc.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/settings_doc.py"
