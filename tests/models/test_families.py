"""Each family against float32 transformers, on every back end and in the layouts that are published."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.errors import StartupError
from splitserve.configs.settings import ModelConfig
from splitserve.engine.models.families import identify
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.kernels.reference import ReferenceBackend
from support.checkpoints import write_tiny_model
from support.engines import Engines
from support.families import FAMILIES, WINDOW, config_of, our_logprobs, prompt, their_logprobs, tiny
from support.gpu import ON_GPU, TRITON_MARKS, gpu_backend


def transformers_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@pytest.mark.parametrize("backend", [None, partial(ReferenceBackend, torch.float32)], ids=["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs(family, backend):
    tokens = prompt(8 * WINDOW)
    ours = our_logprobs(tiny(family), tokens, backend=backend, max_num_batched_tokens=75)
    assert (ours - their_logprobs(transformers_model(tiny(family)), tokens)).abs().mean() < 1e-4


def unprepared_gpu_backend():
    """Graphs have their own test, and are slow to make in the interpreter."""
    backend = gpu_backend()
    backend.prepare = lambda *_: None
    return backend


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=TRITON_MARKS) for family in FAMILIES if "sparse" not in family]
)
def test_logprobs_on_triton(family):
    tokens = prompt(70 if "3.5" in family or "moe" in family else 3 * WINDOW)  # the interpreter is slow at those
    ours = our_logprobs(tiny(family), tokens, backend=unprepared_gpu_backend, max_num_batched_tokens=64)
    assert (ours - their_logprobs(transformers_model(tiny(family)), tokens)).abs().mean() < 1e-4


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_states_and_experts_in_padded_graphs_and_through_a_transfer():
    def capturing():
        from support.gpu_drivers import Capturing

        return gpu_backend(driver=None if ON_GPU else Capturing())

    requests = [Request("", prompt(length), 2, Sampling(temperature=0), logprobs=0) for length in (17, 1, 2)]
    settings = dict(kv_cache_memory="8MiB", max_num_batched_tokens=4, speculate="off", timeout=120)
    backends = iter([capturing(), unprepared_gpu_backend()])
    with (
        Engines(tiny("qwen3.5-moe"), True, partial(next, backends), **settings) as ours,
        Engines(tiny("qwen3.5-moe")) as cpu,
    ):
        for result, expected in zip(ours.run(*requests), cpu.run(*requests), strict=True):
            assert [p.value for p in result.logprobs] == pytest.approx([p.value for p in expected.logprobs], abs=1e-4)
        assert ours.decode.receiver.bytes_received and (ON_GPU or ours.decode.runner._backend.driver.replays)


@pytest.mark.parametrize("family", ["gemma3-window-first", "qwen3.5-moe"])
def test_int8_stays_close(family):
    tokens = prompt(3 * WINDOW)
    assert (
        0
        < (our_logprobs(tiny(family), tokens, quantization="int8") - our_logprobs(tiny(family), tokens)).abs().mean()
        < 0.2
    )


@pytest.mark.parametrize("family", ["qwen3-moe", "gemma3-window-first", "qwen3.5-state-first", "qwen3.5-moe"])
def test_bfloat16_is_no_worse_than_theirs(family):
    tokens, folder = prompt(8 * WINDOW), tiny(family)
    exact, theirs = (their_logprobs(transformers_model(folder, t), tokens) for t in (torch.float32, torch.bfloat16))
    assert (our_logprobs(folder, tokens, dtype="bfloat16") - exact).abs().mean() < (theirs - exact).abs().mean()


VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=32)
QWEN_VISION = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=1, out_hidden_size=64)


@pytest.mark.parametrize(
    ("family", "architecture", "vision", "embedding"),
    [
        ("gemma3-window-first", "Gemma3", VISION, "language_model.model.embed_tokens.weight"),
        ("qwen3.5-state-first", "Qwen3_5", QWEN_VISION, "model.language_model.embed_tokens.weight"),
        ("qwen3.5-moe", "Qwen3_5Moe", QWEN_VISION, "model.language_model.embed_tokens.weight"),
    ],
)
def test_text_towers_of_multimodal_checkpoints(tmp_path, family, architecture, vision, embedding):
    kind = getattr(transformers, f"{architecture}ForConditionalGeneration")
    torch.manual_seed(0)
    model = kind(kind.config_class(text_config=config_of(family).to_dict(), vision_config=vision))
    tokens, weights = prompt(3 * WINDOW), write_tiny_model(tmp_path, model) / "model.safetensors"
    expected = their_logprobs(model, tokens)
    assert embedding in load_file(weights)
    assert (our_logprobs(tmp_path, tokens) - expected).abs().mean() < 1e-4

    # As the model holds them, experts are stacked and every family nests alike.
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, weights)
    assert (our_logprobs(tmp_path, tokens) - expected).abs().mean() < 1e-4


def identified(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(ModelConfig(model=str(folder)), folder)
    return checkpoint, identify(checkpoint)[1]


def test_a_gemma_config_that_leaves_out_defaults_reads_as_in_transformers(tmp_path):
    text = dict(model_type="gemma3_text", hidden_size=2560, intermediate_size=10240, num_hidden_layers=34)
    text |= dict(sliding_window=1024, rope_scaling=dict(rope_type="linear", factor=8.0))
    whole = dict(architectures=["Gemma3ForConditionalGeneration"], model_type="gemma3", torch_dtype="bfloat16")
    checkpoint, ours = identified(tmp_path, whole | dict(text_config=text))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    for name in ("vocab_size", "head_dim", "num_attention_heads", "num_key_value_heads", "query_pre_attn_scalar"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert (checkpoint.max_model_len, ours.torch_dtype) == (theirs.max_position_embeddings, "bfloat16")
    assert [kind.window for kind in ours.layer_kinds] == [1024 if "slid" in t else None for t in theirs.layer_types]
    for rope, given in [(ours.rope, "full_attention"), (ours.local_rope, "sliding_attention")]:
        assert {key: getattr(rope, key) for key in theirs.rope_parameters[given]} == theirs.rope_parameters[given]


def test_qwen3_moe_counts_its_experts_under_the_published_name(tmp_path):
    folder, tokens = shutil.copytree(tiny("qwen3-moe"), tmp_path / "model"), prompt(20)
    config = json.loads((folder / "config.json").read_text())
    config.pop("num_local_experts", None)
    identified(folder, config | dict(num_experts=6))
    assert torch.equal(our_logprobs(folder, tokens), our_logprobs(tiny("qwen3-moe"), tokens))


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("mistral", "layer_types", ["full_attention"] * 2),
        ("mistral", "partial_rotary_factor", 0.5),
        ("qwen2", "rope_scaling", dict(rope_type="yarn", factor=4.0)),
        ("qwen2", "dual_chunk_attention_config", dict(chunk_size=64)),
        ("qwen3", "layer_types", ["full_attention"]),
        ("qwen3", "layer_types", ["sliding_attention"] * 2),
        ("qwen3-moe", "moe_intermediate_size", 48),
        ("qwen3-moe", "num_experts_per_tok", 7),
        ("gemma3-full-first", "attn_logit_softcapping", 50.0),
        ("gemma3-full-first", "final_logit_softcapping", 30.0),
        ("gemma3-full-first", "use_bidirectional_attention", True),
        ("gemma3-full-first", "hidden_activation", "gelu"),
        ("gemma3-full-first", "layer_types", ["chunked_attention"] * 2),
        ("qwen3.5-full-first", "layer_types", ["linear_attention"] * 2),
        ("qwen3.5-full-first", "linear_conv_kernel_dim", 3),
        ("qwen3.5-full-first", "linear_value_head_dim", 64),
        ("qwen3.5-full-first", "attention_bias", True),
        ("qwen3.5-moe", "shared_expert_intermediate_size", 128),
    ],
)
def test_unsupported_options_are_refused_by_name(tmp_path, family, option, value):
    config = json.loads((tiny(family) / "config.json").read_text())
    with pytest.raises(StartupError, match=f"config.json that is not supported.*({option}|yarn)"):
        identified(tmp_path, config | {option: value})
