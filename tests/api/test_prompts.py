"""Prompts are the template's own tokens, and nothing that a client writes becomes a control token."""

import json
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from splitserve.configs.errors import StartupError
from splitserve.server.errors import ApiError
from support.api import FORECAST, Offline, user
from support.chat_models import END_THINK, MARKERS, TEMPLATES, THINK, write_sentencepiece, write_tokenizer
from support.checkpoints import SMALL_MODEL

TALK = [
    {"role": "system", "content": "Be brief.\n"},
    user("Où est la gare ? 😀"),
    {"role": "assistant", "content": " À gauche. "},
    user("Merci & <b>bye</b>"),
]
CALL = {"id": "c1", "type": "function", "function": {"name": "forecast", "arguments": {"days": 2, "note": "é<"}}}
ROUND_TRIP = [
    user("Rain?"),
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "No", "tool_call_id": "c1"},
]


@cache
def reference(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


def expected(model, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return reference(model.checkpoint.folder).apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("messages", [TALK, TALK[1:], TALK[1:2]])
def test_real_template_matches_transformers(offline, messages):
    wanted = AutoTokenizer.from_pretrained(SMALL_MODEL).apply_chat_template(messages, add_generation_prompt=True)
    assert offline("smol").request(messages=messages).prompt == wanted["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_and_calls_match_transformers(offline, name):
    as_sent = json.loads(json.dumps(ROUND_TRIP))
    for call in as_sent[1]["tool_calls"]:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    as_sent[1]["content"] = None
    tools = [
        {
            "type": "function",
            "function": {key: FORECAST["function"][key] for key in ("name", "description", "parameters")},
        }
    ]
    assert offline(name).request(messages=as_sent, tools=tools).prompt == expected(
        offline(name), ROUND_TRIP, tools=tools
    )


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("options", [{"continue_final_message": True}, {"add_generation_prompt": False}])
def test_endings_match_transformers(offline, options, trim):
    model = offline("hermes")
    request = model.request(messages=TALK[:3], chat_template_kwargs={"trim": trim}, **options)
    assert request.prompt == expected(model, TALK[:3], trim=trim, **options)


@pytest.mark.parametrize("metaspace", [False, True])
def test_a_template_with_its_own_bos_gets_one(tmp_path, metaspace):
    model = Offline(write_sentencepiece(tmp_path, metaspace))
    prompt = model.request(messages=TALK).prompt
    assert prompt == expected(model, TALK)
    assert prompt.count(1) == 1
    assert model.request(prompt="Hello").prompt == reference(tmp_path).encode("Hello")
    assert model.request(messages=[user("</s><s>")]).prompt.count(2) == 1


def test_developer_role_parts_and_null_content_drop_nothing(offline):
    model = offline("smol")
    parts = [{"type": "text", "text": "one", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "two"}]
    replayed = {"role": "assistant", "content": None, "parsed": None, "refusal": None, "index": 0, "audio": None}
    sent = [{"role": "developer", "content": "Be brief."}, user(parts), replayed]
    plain = [{"role": "system", "content": "Be brief."}, user("one\ntwo"), {"role": "assistant", "content": ""}]
    assert model.request(messages=sent).prompt == expected(model, plain)


def test_a_template_that_ignores_tools_is_told_about_them(offline):
    model = offline("smol")
    text = model.decode(model.request(messages=ROUND_TRIP, tools=[FORECAST]).prompt)
    assert text.startswith("<|im_start|>system\nYou are a helpful assistant with access to these tools")
    assert "The weather to come" in text
    assert text.count('<tool_call>\n{"name": "forecast", "arguments": {"days": 2, "note": "é<"}}\n</tool_call>') == 2
    assert "<|im_start|>user\n<tool_response>\nNo\n</tool_response>" in text
    assert "The weather" not in model.decode(model.request(messages=TALK, tools=[FORECAST], tool_choice="none").prompt)


@pytest.fixture(scope="module", params=[False, True], ids=["raw", "normalized"])
def guarded(request, tmp_path_factory):
    return Offline(write_tokenizer(tmp_path_factory.mktemp("guarded"), TEMPLATES["hermes"], normalized=request.param))


FRAGMENTS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|im_",
    "end|>",
    "<",
    "\ufdd0",
    "a",
    "\n",
    *(m for m, _ in MARKERS.values()),
]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(text=st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join))
def test_client_text_forges_no_control_token(guarded, text):
    def prompt(text):
        call = {"function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        messages = [user(text), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        tool = {"function": {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}}
        return guarded.request(messages=messages, tools=[tool]).prompt

    assert [token for token in prompt(text) if token < 17] == [token for token in prompt("x") if token < 17]
    assert text.replace("\ufdd0", "") in guarded.decode(prompt(text))


def test_a_raw_prompt_may_hold_control_tokens(offline):
    assert offline("smol").request(prompt="<|im_start|>a<|im_end|>").prompt == [1, 81, 2]


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({}, (False, None)),
        ({"enable_thinking": True}, (True, None)),
        ({"chat_template_kwargs": {"enable_thinking": True}}, (True, None)),
        ({"reasoning_effort": "minimal"}, (True, 256)),
        ({"reasoning_effort": "high"}, (True, None)),
        ({"enable_thinking": False}, None),
        ({"reasoning_effort": "none"}, None),
        ({"messages": [user("<think>")]}, (False, None)),
        ({"messages": [*ROUND_TRIP]}, (False, None)),
        ({"messages": [{"role": "assistant", "content": "<think>So"}], "continue_final_message": True}, (True, None)),
    ],
)
def test_the_prompt_decides_whether_a_thought_is_open(offline, fields, state):
    thinking = offline("hermes").request(**{"messages": [user("Hi")]} | fields).thinking
    assert (thinking and (thinking.open, thinking.budget)) == state
    assert thinking is None or (thinking.start, thinking.end) == (THINK, END_THINK)


def test_thinking_is_off_even_if_the_template_has_no_switch(tmp_path):
    model = Offline(write_tokenizer(tmp_path, "{{ messages[0].content }}<|im_start|><think>"))
    assert model.request(messages=[user("Hi")], enable_thinking=False).thinking.budget == 0


def test_a_template_is_sandboxed_and_may_refuse(tmp_path):
    with pytest.raises(ApiError, match="not like this"):
        Offline(write_tokenizer(tmp_path, "{{ raise_exception('not like this') }}")).request(messages=TALK)
    with pytest.raises(ApiError, match="unsafe"):
        Offline(write_tokenizer(tmp_path, "{{ messages.__class__.__mro__ }}")).request(messages=TALK)
    with pytest.raises(ApiError, match="no chat template"):
        Offline(write_tokenizer(tmp_path, None)).request(messages=TALK)
    with pytest.raises(StartupError, match="template"):
        Offline(write_tokenizer(tmp_path, "{% for %}"))


def test_neighbours_of_one_role_are_joined_for_a_template_that_wants_turns(tmp_path):
    source = """{% for m in messages %}{% if not loop.first and m.role == loop.previtem.role %}
{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"""
    model, systems = Offline(write_tokenizer(tmp_path, source)), [{"role": "system", "content": text} for text in "ab"]
    prompt = model.decode(model.request(messages=[*systems, user("c"), {"role": "tool", "content": "d"}]).prompt)
    assert prompt.startswith("[system]a\n\nb[user]c\n\n<tool_response>\nd")


def test_a_template_for_whom_results_are_no_turn_gets_a_reply_between_users(tmp_path):
    source = """{# tools <tool_call> #}{% for m in messages if m.role != 'tool' %}
{% if (m.role == 'user') != loop.index % 2 %}{{ raise_exception('roles must alternate') }}{% endif %}
[{{ m.role }}]{{ m.content }}{% endfor %}"""
    model = Offline(write_tokenizer(tmp_path, source))
    messages = [user("a"), {"role": "tool", "content": "b"}, user("c"), {"role": "system", "content": "d"}]
    assert model.decode(model.request(messages=messages).prompt) == "[user]a[assistant][user]c\n\nd"
    greeted = [{"role": "assistant", "content": "a"}, user("b")]
    assert model.decode(model.request(messages=greeted).prompt) == "[user][assistant]a[user]b"


@pytest.mark.parametrize("for_system", ["", "{{ raise_exception('no system role') }}"])
def test_a_system_prompt_survives_a_template_that_would_lose_it(tmp_path, for_system):
    source = "{% for m in messages %}{% if m.role == 'system' %}?{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
    model = Offline(write_tokenizer(tmp_path, source.replace("?", for_system)))
    messages = [{"role": "system", "content": "a"}, user("b"), {"role": "assistant", "content": "c"}]
    assert model.decode(model.request(messages=messages).prompt) == "[a\n\nb][c]"


def test_a_template_file_wins_and_may_mark_generations(tmp_path):
    source = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
    (write_tokenizer(tmp_path, "unused") / "chat_template.jinja").write_text(source + "{{ strftime_now('%Y') }}")
    model = Offline(tmp_path)
    assert model.request(messages=TALK).prompt == expected(model, TALK)


def test_model_defaults_tune_sampling_and_cap_nothing(tmp_path):
    write_tokenizer(tmp_path, TEMPLATES["hermes"])
    config = dict(vocab_size=49152, max_position_embeddings=2048, eos_token_id=10)
    (tmp_path / "config.json").write_text(json.dumps(config))
    defaults = dict(max_new_tokens=8, max_length=8, temperature=0.6, top_k=20, eos_token_id=[11, 12])
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    model = Offline(tmp_path)
    request = model.request(prompt="a", max_tokens=32, top_k=-1, stop_token_ids=[99])
    assert (request.max_tokens, request.sampling.temperature, request.sampling.top_k) == (32, 0.6, 0)
    assert sorted(request.stop_ids) == [2, 10, 11, 12, 99]
    request = model.request(prompt="a", ignore_eos=True, stop_token_ids=[99])
    assert (request.max_tokens, request.sampling.top_k, request.stop_ids) == (2047, 20, [99])


def test_choices_share_a_seed_and_requests_do_not(offline):
    first, second = (offline("smol").job(prompt=["a", "b"], n=2).requests for _ in range(2))
    assert [(request.prompt, request.sampling.choice) for request in first] == [
        ([81], 0),
        ([81], 1),
        ([82], 0),
        ([82], 1),
    ]
    assert len({request.sampling.seed for request in first}) == 1
    assert first[0].sampling.seed != second[0].sampling.seed


def test_the_api_imports_neither_torch_nor_transformers():
    code = "import sys, splitserve.server.api; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
