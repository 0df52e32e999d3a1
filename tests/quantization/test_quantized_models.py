"""Whole models: int8 at load, the small copy, published FP8 checkpoints, and the formats that are refused."""

import json
import random
import shutil
from array import array
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.errors import StartupError
from splitserve.configs.settings import EngineConfig, ModelConfig
from splitserve.engine.loading.load import load, load_small_copy
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.kernels.batch import BatchBuffers, Span
from support import families
from support.checkpoints import SMALL_MODEL, write_tiny_llama
from support.engines import Engines
from support.gpu import gpu_backend

TEXT = (
    "The ferry left an hour late, because a lorry had stalled on the ramp. Nobody on board seemed to mind. The "
    "children counted gulls, their parents argued about lunch, and an old man by the window slept through all of it."
)
SHAPE = dict(vocab_size=100, hidden_size=144, intermediate_size=160, num_hidden_layers=1, initializer_range=0.05)
TOKENS = random.Random(0).choices(range(100), k=12)


def compressed(**weights):
    group = dict(targets=["Linear"], weights=dict(type="float", num_bits=8, symmetric=True) | weights)
    return dict(quant_method="compressed-tensors", format="float-quantized", config_groups=dict(group_0=group))


# The config, the scales' name, and the rows and inputs that share a scale.
PUBLISHED = {
    "tensor": (dict(quant_method="fp8", activation_scheme="static"), "weight_scale", (None, None)),
    "channel": (compressed(strategy="channel"), "weight_scale", (1, None)),
    "block": (dict(quant_method="fp8", weight_block_size=[128, 128]), "weight_scale_inv", (128, 128)),
}


def open_model(model, backend=None, **settings):
    checkpoint = Checkpoint.open(ModelConfig(model=str(model), max_model_len=128))
    return load(checkpoint, EngineConfig(device="cpu", **settings), backend)


def logprobs(loaded, tokens, model=None):
    ops, config = loaded.backend, loaded.model.config
    pool = ops.new_pool(config.num_hidden_layers, config.kv_heads, 8, 16, config.head_size)
    batch = BatchBuffers(128, 8, 16, ops.tile_rows, ops.device).fill(
        [Span(tokens, 0, array("i", range(8)), len(tokens))]
    )
    logits = ops.run(partial((model or loaded.model).forward, pool), batch)
    ops.rest()
    return logits.log_softmax(1).cpu()


def divergence(exact, other):
    return (exact.exp() * (exact - other)).sum(1).mean().item()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"), head_dim=16, attention_bias=True, **SHAPE)


def copy_with(model, folder, quantization_config):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text()) | dict(quantization_config=quantization_config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def publish(model, folder, kind):
    """Writes the model in FP8, and gives the log-probabilities that transformers finds for the rounded weights."""
    config, suffix, (height, width) = PUBLISHED[kind]
    tensors, rounded = load_file(model / "model.safetensors"), AutoModelForCausalLM.from_pretrained(model)
    for name, weight in rounded.state_dict().items():
        if name.endswith("_proj.weight"):
            blocks = [band.split(width or weight.shape[1], 1) for band in weight.split(height or len(weight))]
            scales, codes = torch.empty(len(blocks), len(blocks[0])), []
            for i, band in enumerate(blocks):
                scales[i] = torch.stack([block.abs().max() / random.Random(i).uniform(100, 448) for block in band])
                parts = [(block / scale).to(torch.float8_e4m3fn) for block, scale in zip(band, scales[i], strict=True)]
                for block, part, scale in zip(band, parts, scales[i], strict=True):
                    block.copy_(part.float() * scale)
                codes.append(torch.cat(parts, 1))
            tensors[name] = torch.cat(codes)
            tensors[name.removesuffix("weight") + suffix] = scales if height else scales.squeeze()
    save_file(tensors, copy_with(model, folder, config) / "model.safetensors")
    return rounded(torch.tensor([TOKENS])).logits[0].detach().log_softmax(1)


def test_a_real_model_stays_close_in_int8_and_in_its_small_copy():
    plain, int8 = open_model(SMALL_MODEL), open_model(SMALL_MODEL, quantization="int8")
    tokens = Tokenizer.from_file(str(plain.checkpoint.folder / "tokenizer.json")).encode(TEXT).ids
    exact = logprobs(plain, tokens)
    assert 0 < divergence(exact, logprobs(int8, tokens)) < 0.015
    assert 0 < divergence(exact, logprobs(plain, tokens, load_small_copy(plain))) < 0.15
    assert torch.equal(logprobs(plain, tokens), exact)
    assert int8.weight_bytes < 0.72 * plain.weight_bytes and plain.small_copy.size < 0.38 * plain.weight_bytes
    assert plain.layout.difference(int8.layout) == "quantization (None and 'int8')"
    assert int8.small_copy is None


@pytest.mark.parametrize("family", ["gemma3-window-first", "qwen3.5-moe"])
def test_other_families_stay_close_in_int8(family):
    folder, tokens = families.tiny(family), families.prompt(40)
    exact, int8 = (families.our_logprobs(folder, tokens, quantization=scheme) for scheme in (None, "int8"))
    assert 0 < (int8 - exact).abs().mean() < 0.1 * exact.std()


def test_the_small_copy_says_whether_it_is_cached(tiny, tmp_path, monkeypatch):
    loaded = open_model(tiny)
    monkeypatch.setenv("SPLITSERVE_CACHE_DIR", str(tmp_path))
    assert not loaded.small_copy.cached
    load_small_copy(loaded)
    assert loaded.small_copy.cached


def test_int8_gives_equal_bits_alone_in_a_crowd_and_split(tiny):
    prompts = [random.Random(length).choices(range(3, 100), k=length) for length in (1, 20, 150)]
    requests = [Request(f"r{i}", prompt, 8, Sampling(seed=i), logprobs=2) for i, prompt in enumerate(prompts)]
    with Engines(tiny, quantization="int8", threads=1) as engines:
        alone = [engines.run(request)[0] for request in requests]
    with Engines(tiny, split=True, quantization="int8", threads=2, max_num_batched_tokens=23) as engines:
        assert engines.run(*requests) == alone
        assert engines.decode.receiver.bytes_received


@pytest.mark.parametrize("kind", PUBLISHED)
def test_fp8_checkpoints_are_widened_on_the_cpu(tiny, tmp_path, kind):
    expected = publish(tiny, tmp_path / "fp8", kind)
    torch.testing.assert_close(logprobs(open_model(tmp_path / "fp8"), TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", PUBLISHED)
def test_fp8_checkpoints_stay_as_they_are_on_a_gpu(tiny, tmp_path, kind):
    expected = publish(tiny, tmp_path / "fp8", kind)
    loaded, name = open_model(tmp_path / "fp8", gpu_backend()), "model.layers.0.mlp.down_proj.weight"
    stored, kept = (
        load_file(tmp_path / "fp8" / "model.safetensors")[name],
        loaded.model.layers[0].feed_forward.down.matrix.quantized.codes,
    )
    assert torch.equal(kept.cpu().view(torch.uint8), stored.view(torch.uint8)) and loaded.model.head.quantized is None
    torch.testing.assert_close(logprobs(loaded, TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("scheme", "most"), [("int8", 1e-4), ("fp8", 2e-3)])
def test_a_model_is_quantised_at_load_on_a_gpu(tiny, scheme, most):
    loaded = open_model(tiny, gpu_backend(), quantization=scheme)
    assert 1e-7 < divergence(logprobs(open_model(tiny), TOKENS), logprobs(loaded, TOKENS)) < most


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        *((dict(quant_method=name), f"names {name}") for name in ("awq", "gptq", "bitsandbytes", "mxfp4")),
        (dict(load_in_8bit=True), "an unnamed method"),
        (compressed(strategy="group", type="int", num_bits=4) | dict(format="pack-quantized"), "pack-quantized"),
        (compressed(strategy="channel", type="int"), "compressed-tensors.*'int'"),
        (compressed(strategy="channel") | dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparse"),
        (dict(quant_method="fp8", weight_block_size=[1, 32]), "weight_block_size"),
        ("fp8", "Expected `object`"),
    ],
)
def test_other_formats_are_refused_by_name_before_any_weights(tiny, tmp_path, config, cause):
    (copy_with(tiny, tmp_path / "other", config) / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=cause):
        open_model(tmp_path / "other")


@pytest.mark.parametrize(("scales", "cause"), [(None, "has no scales"), (torch.ones(3, 3), "do not fit")])
def test_fp8_weights_need_scales_that_fit(tiny, tmp_path, scales, cause):
    publish(tiny, tmp_path / "fp8", "block")
    file, name = tmp_path / "fp8" / "model.safetensors", "model.layers.0.mlp.up_proj.weight_scale_inv"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items() if key != name}
    save_file(tensors if scales is None else tensors | {name: scales}, file)
    with pytest.raises(StartupError, match=cause):
        open_model(tmp_path / "fp8")


def test_fp8_at_load_is_refused_on_the_cpu(tiny):
    with pytest.raises(StartupError, match="--quantization fp8 needs a GPU"):
        open_model(tiny, quantization="fp8")
