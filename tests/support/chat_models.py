"""Tokenizers and chat templates with thinking tokens and each tool format, for checkpoints that tests write."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import ModelConfig
from support.checkpoints import SMALL_MODEL

# Take the places of SmolLM2's unused special tokens. True marks the ones that stay special.
MARKERS = {
    3: ("<think>", False),
    4: ("</think>", False),
    5: ("<tool_call>", False),
    6: ("</tool_call>", False),
    7: ("[TOOL_CALLS]", True),
    8: ("[ARGS]", True),
    9: ("<|python_tag|>", True),
}
THINK, END_THINK = 3, 4


def template(call, before_calls="", between_calls="\n", after_calls="", result_role="tool"):
    """`call` writes one call `f`. Unless the client says which, the model decides whether to think."""
    return f"""\
{{% if tools %}}
<|im_start|>system
Tools: {{{{ tools | tojson }}}}<|im_end|>
{{% endif %}}
{{% for message in messages %}}
<|im_start|>{{{{ '{result_role}' if message.role == 'tool' else message.role }}}}
{{% if message.reasoning_content is defined %}}<think>{{{{ message.reasoning_content }}}}</think>{{% endif %}}
{{{{ message.content | trim if trim else message.content }}}}
{{%- for entry in message.tool_calls or [] %}}
    {{% set f = entry.function %}}
    {{{{- {before_calls!r} if loop.first else {between_calls!r} }}}}{call}{{{{ {after_calls!r} if loop.last }}}}
{{%- endfor %}}<|im_end|>
{{% endfor %}}
{{% if add_generation_prompt %}}
<|im_start|>assistant
{{% if enable_thinking is defined %}}{{{{ '<think>\\n' if enable_thinking else '<think></think>\\n' }}}}{{% endif %}}
{{% endif %}}"""


AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
AS_XML = """<function={{ f.name }}>
{% for key, value in f.arguments.items() %}
<parameter={{ key }}>
{{ value | tojson if value is mapping or value is iterable and value is not string else value }}
</parameter>
{% endfor %}
</function>"""
TEMPLATES = {
    "hermes": template(f"<tool_call>\n{AS_JSON}\n</tool_call>"),
    "xml": template(f"<tool_call>\n{AS_XML}\n</tool_call>"),
    "llama": template(AS_JSON.replace('"arguments"', '"parameters"'), "<|python_tag|>", "; ", result_role="ipython"),
    "mistral-array": template(AS_JSON, "[TOOL_CALLS] [", ", ", "]"),
    "mistral-named": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", between_calls=""),
}


def write_tokenizer(folder, chat_template, normalized=False):
    """SmolLM2's tokenizer with `MARKERS` in it."""
    source = Checkpoint.open(ModelConfig(model=SMALL_MODEL)).read_json("tokenizer.json")
    for token in source["added_tokens"]:
        token["normalized"] = normalized
        if token["id"] in MARKERS:
            del source["model"]["vocab"][token["content"]]
            token["content"], token["special"] = MARKERS[token["id"]]
            source["model"]["vocab"][token["content"]] = token["id"]
    (folder / "tokenizer.json").write_text(json.dumps(source))
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    return _describe(folder, chat_template, 49152, bos_token="<|im_start|>", eos_token="<|im_end|>")


def write_sentencepiece(folder, metaspace):
    """A byte-fallback tokenizer in either of the two layouts that Llama 2 and Mistral checkpoints have."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        ["Hello there, the weather is fine. user: bot:"], trainers.BpeTrainer(show_progress=False)
    )
    learned = json.loads(learner.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab, merges = {name: index for index, name in enumerate(names)}, [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True, unk_token="<unk>"))
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in names[:3]])
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    chat_template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}bot:"
    return _describe(folder, chat_template, len(names), bos_token="<s>", eos_token="</s>")


def _describe(folder, chat_template, vocab_size, **named_tokens):
    config = dict(named_tokens, tokenizer_class="PreTrainedTokenizerFast", chat_template=chat_template)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps(dict(vocab_size=vocab_size, max_position_embeddings=2048)))
    return folder
