"""Start-up refuses what it cannot serve, by name, and its disk cache never serves stale weights."""

import json
import os
import shutil

import pytest

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.errors import StartupError
from splitserve.configs.settings import EngineConfig, ModelConfig
from splitserve.engine.loading.disk_cache import cached_file
from splitserve.engine.loading.load import load
from splitserve.engine.protocol.request import Request
from support.checkpoints import write_tiny_llama
from support.engines import Engines

REQUEST = Request("any", [5, 6, 7], 4, logprobs=0)


def copy_of(model, folder, weights=True, **config):
    shutil.copytree(model, folder, ignore=None if weights else shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def open_model(folder, **settings):
    return load(Checkpoint.open(ModelConfig(model=str(folder))), EngineConfig(device="cpu", **settings))


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        (dict(architectures=["GPT2LMHeadModel"]), {}, "GPT2LMHeadModel"),
        (dict(hidden_act="gelu"), {}, "hidden_act"),
        (dict(rope_parameters=dict(rope_type="yarn")), {}, "yarn"),
        (dict(rope_scaling=dict(type="dynamic", factor=2.0)), {}, "dynamic"),
        (dict(quantization_config=dict(quant_method="gptq")), {}, "quantization_config"),
        (dict(head_dim=20), {}, "head size"),
        (dict(vocab_size=2**40), {}, "weights need"),
        ({}, dict(kv_cache_memory="64KiB"), "lower --max-model-len"),
        ({}, dict(kv_cache_memory="900TiB"), "--kv-cache-memory"),
        ({}, {}, "no complete model.safetensors"),
    ],
)
def test_refusals_need_no_weights(tiny_model, tmp_path, config, settings, cause):
    with pytest.raises(StartupError, match=cause):
        open_model(copy_of(tiny_model, tmp_path / "model", weights=False, **config), **settings)


@pytest.mark.parametrize(
    ("config", "cause"), [(dict(num_hidden_layers=3), "no tensor model.layers.2"), (dict(vocab_size=9), "has shape")]
)
def test_weights_that_do_not_match_their_config(tiny_model, tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause):
        open_model(copy_of(tiny_model, tmp_path / "model", **config))


def test_a_cut_download(tiny_model, tmp_path):
    weights = copy_of(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    with pytest.raises(StartupError, match="damaged"):
        open_model(weights.parent)


def test_the_pool_follows_the_budget(tiny_model):
    block_bytes = 2 * 2 * 2 * 16 * 16 * 4  # layers, heads, keys and values, tokens, head size, float32
    assert open_model(tiny_model, kv_cache_memory="3MiB").blocks == 3 * 2**20 // block_bytes


def test_dummy_weights_are_the_same_on_every_worker(tiny_model, tmp_path):
    model = copy_of(tiny_model, tmp_path / "model", weights=False)
    request = Request("any", list(range(40)), 4, logprobs=0)
    with Engines(model, load_format="dummy") as mixed, Engines(model, split=True, load_format="dummy") as split:
        assert mixed.run(request) == split.run(request)


def test_weights_replaced_in_place_are_noticed(tmp_path):
    results = []
    for seed in (1, 2, 1):
        with Engines(write_tiny_llama(tmp_path, seed, vocab_size=101)) as engines:
            results += engines.run(REQUEST)
    assert results[0] == results[2] != results[1]


def test_a_new_file_makes_room_by_deleting_only_our_long_unused_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITSERVE_CACHE_DIR", str(tmp_path))

    def use(key):
        return cached_file("weights", key, lambda out: out.write(b"packed"))

    unused, used, foreign = use("unused"), use("used"), tmp_path / "weights" / "model.safetensors"
    foreign.touch()
    for file in (unused, used, foreign):
        os.utime(file, (0, 0))
    use("used")
    use("new")
    assert [file.exists() for file in (unused, used, foreign)] == [False, True, True]
