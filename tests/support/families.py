"""A tiny random checkpoint of each model family, written by transformers, and its log-probabilities there."""

import functools
import json
import random
import tempfile
from pathlib import Path

import torch
import transformers

from splitserve.engine.protocol.request import Request

from .checkpoints import TINY, write_tiny_model
from .engines import Engines

VOCABULARY, WINDOW = 500, 40
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SMALL = TINY | dict(vocab_size=VOCABULARY, head_dim=32)
WINDOWED = dict(use_sliding_window=True, sliding_window=WINDOW)
EXPERTS = dict(moe_intermediate_size=64, num_experts=6, num_experts_per_tok=2)
GEMMA = dict(
    sliding_window=WINDOW,
    query_pre_attn_scalar=24,
    rope_parameters={FULL: dict(rope_type="linear", factor=8.0, rope_theta=1e6), SLIDING: dict(rope_type="default")},
)
DELTA = dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=32, linear_value_head_dim=32)


def layers(*types):
    return dict(layer_types=list(types), num_hidden_layers=len(types))


FAMILIES = {
    "mistral": ("MistralForCausalLM", dict(sliding_window=WINDOW)),
    "qwen2": ("Qwen2ForCausalLM", WINDOWED | dict(max_window_layers=1, tie_word_embeddings=True)),
    "qwen3": ("Qwen3ForCausalLM", dict(attention_bias=True)),
    "qwen3-moe": ("Qwen3MoeForCausalLM", EXPERTS | dict(norm_topk_prob=True)),
    "qwen3-moe-sparse": ("Qwen3MoeForCausalLM", EXPERTS | WINDOWED | dict(mlp_only_layers=[1], num_experts=19)),
    "gemma3-window-first": ("Gemma3ForCausalLM", GEMMA | layers(SLIDING, SLIDING, FULL)),
    "gemma3-full-first": ("Gemma3ForCausalLM", GEMMA | layers(FULL, SLIDING)),
    "qwen3.5-state-first": ("Qwen3_5ForCausalLM", DELTA | layers(LINEAR, LINEAR, FULL)),
    "qwen3.5-full-first": ("Qwen3_5ForCausalLM", DELTA | layers(FULL, LINEAR)),
    "qwen3.5-moe": (
        "Qwen3_5MoeForCausalLM",
        DELTA | EXPERTS | layers(LINEAR, FULL) | dict(shared_expert_intermediate_size=64),
    ),
}
_FOLDER = tempfile.TemporaryDirectory(prefix="tiny-families-")


def config_of(family):
    architecture, options = FAMILIES[family]
    return getattr(transformers, architecture).config_class(**json.loads(json.dumps(SMALL | options)))


@functools.cache
def tiny(family):
    torch.manual_seed(0)
    model = getattr(transformers, FAMILIES[family][0])(config_of(family))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, a state would forget within a token or two
            parameter.data -= 5
    return write_tiny_model(Path(_FOLDER.name, family), model)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def their_logprobs(model, tokens):
    with torch.no_grad():
        logits = model.eval()(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def our_logprobs(folder, tokens, **settings):
    with Engines(folder, **dict(kv_cache_memory="8MiB") | settings) as engines:
        (result,) = engines.run(Request("score", tokens, max_tokens=0, prompt_logprobs=0))
    return torch.tensor([logprob.value for logprob in result.prompt_logprobs])
