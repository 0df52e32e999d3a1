"""Our log-probabilities against transformers', on real weights and on every config option."""

import json
import pydoc_data.topics
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitserve.engine.protocol.request import Request, Sampling
from splitserve.kernels.reference import ReferenceBackend
from support.checkpoints import SMALL_MODEL, write_tiny_llama
from support.engines import Engines

LLAMA3_ROPE = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)


def theirs(model, tokens, dtype=torch.float32):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(torch.tensor([tokens])).logits[0, :-1]
    return logits.float().log_softmax(1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def ours(model, tokens, **settings):
    with Engines(model, **settings) as engines:
        (result,) = engines.run(Request("score", tokens, max_tokens=0, prompt_logprobs=0))
    assert (result.tokens, result.finish) == ([], "length")
    return torch.tensor([logprob.value for logprob in result.prompt_logprobs])


@pytest.fixture(scope="module")
def prose():
    tokens = AutoTokenizer.from_pretrained(SMALL_MODEL).encode(pydoc_data.topics.topics["execmodel"][:3000])[:400]
    return tokens, theirs(SMALL_MODEL, tokens)


def test_real_weights_in_float32(prose):
    tokens, exact = prose
    error = (ours(SMALL_MODEL, tokens, dtype="float32") - exact).abs().mean()
    print(f"mean error {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_no_worse_than_theirs(prose, dtype):
    tokens, exact = prose
    our_error = (ours(SMALL_MODEL, tokens, dtype=dtype) - exact).abs().mean()
    their_error = (theirs(SMALL_MODEL, tokens, getattr(torch, dtype)) - exact).abs().mean()
    print(f"mean error {our_error:.1e}, theirs {their_error:.1e}")
    assert our_error <= their_error


@pytest.mark.parametrize("backend", [None, lambda: ReferenceBackend(torch.float32)], ids=["cpu", "reference"])
@pytest.mark.parametrize(
    "config",
    [
        dict(rope_parameters=LLAMA3_ROPE | dict(rope_theta=500000.0), tie_word_embeddings=True),
        dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=1000.0), num_key_value_heads=4),
        dict(attention_bias=True, mlp_bias=True, head_dim=48, num_key_value_heads=1),
    ],
    ids=["llama3", "linear", "biases"],
)
def test_config_options(tmp_path, config, backend):
    model = write_tiny_llama(tmp_path, vocab_size=1001, **config)
    tokens = random.Random(0).choices(range(1001), k=300)
    assert (ours(model, tokens, backend=backend) - theirs(model, tokens)).abs().mean() < 1e-3


def test_llama3_config_as_published_and_in_shards(tmp_path):
    whole = write_tiny_llama(tmp_path / "whole", vocab_size=1001, rope_parameters=LLAMA3_ROPE | dict(rope_theta=5e5))
    model = tmp_path / "shards"
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(model, max_shard_size="100KB")
    (model / "tokenizer.json").write_bytes((whole / "tokenizer.json").read_bytes())
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    (model / "config.json").write_text(json.dumps(config | dict(rope_theta=5e5, rope_scaling=LLAMA3_ROPE)))
    tokens = random.Random(1).choices(range(1001), k=200)
    assert len(list(model.glob("*.safetensors"))) > 1
    assert (ours(model, tokens) - theirs(whole, tokens)).abs().mean() < 1e-3


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_reply_through_a_transfer(tmp_path, penalty):
    model = write_tiny_llama(tmp_path, vocab_size=101)
    prompt = random.Random(2).choices(range(101), k=40)
    expected = AutoModelForCausalLM.from_pretrained(model).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=40, eos_token_id=None, repetition_penalty=penalty
    )
    with Engines(model, split=True) as engines:
        (result,) = engines.run(Request("greedy", prompt, 40, Sampling(temperature=0, repetition_penalty=penalty)))
        assert engines.decode.receiver.bytes_received > 0
    assert result.tokens == expected[0, 40:].tolist()
