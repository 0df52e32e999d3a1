"""Checkpoints for tests: a real small one, and tiny random ones that transformers writes."""

import shutil

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import ModelConfig

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = dict(
    hidden_size=64,
    intermediate_size=112,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=2048,
    vocab_size=49152,
    initializer_range=0.2,
    bos_token_id=1,
    eos_token_id=2,
)


def write_tiny_llama(folder, seed=0, **config):
    """A random float32 Llama with SmolLM2's tokenizer and chat template. `config` overrides `TINY`."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    return write_tiny_model(folder, LlamaForCausalLM(LlamaConfig(**TINY | config)))


def write_tiny_model(folder, model):
    import torch

    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide their misuse
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    source = Checkpoint.open(ModelConfig(model=SMALL_MODEL)).folder
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(source / name, folder)
    return folder
