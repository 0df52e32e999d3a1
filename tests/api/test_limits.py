"""Each serving limit, on each endpoint, through real workers, split and mixed."""

import re
from contextlib import ExitStack
from importlib.resources import files
from itertools import chain

import pydantic
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.configs.limits import ServingLimitsConfig
from splitserve.server.errors import ApiError
from support.api import CHAT, COMPLETIONS, ENDPOINTS, RESPONSES, Offline, answer_of, body_for, user
from support.chat_models import END_THINK, THINK, write_sentencepiece
from support.checkpoints import SMALL_MODEL
from support.cluster import Cluster, wait_for

CONTEXT = 128
SHARED = ["--max-model-len", CONTEXT, "--disaggregate", "always"]
LIMITED = [
    *("--max-completion-tokens", 20, "--reasoning-max-tokens", 6, "--response-max-tokens", 16),
    *("--min-completion-tokens", 3, "--input-max-tokens", 200, "--truncate-prompt-tokens"),
]
WORD, EOS = 2229, 2
# A block of the tiny model takes 8 KiB, so two requests that each fill the context cannot both stay in this pool.
SMALL_POOL = ["--kv-cache-memory", "96KiB"]


@pytest.fixture(scope="module", params=[("prefill", "decode"), ("mixed",)], ids=["split", "mixed"])
def routers(request, thinker):
    """Two routers in front of the same workers: one with every limit set, and one with none."""
    with ExitStack() as stack:
        limited, free = (stack.enter_context(Cluster(thinker, 0, 0, flags=SHARED + own)) for own in (LIMITED, []))
        for role in request.param:
            free.start_worker(role, ["--router", free.router_address, "--router", limited.router_address, *SMALL_POOL])
        free.wait_ready()
        wait_for(lambda: len(limited.workers()) == len(request.param))
        yield {"limited": limited, "free": free}


def request_for(cluster, path, prompt_tokens, thinking=False, says=WORD, **fields):
    """A prompt of exactly that many tokens, to which the model says one token for as long as it may."""
    fields["logit_bias"] = {WORD: 50, says: 100}
    if path == COMPLETIONS:
        return body_for(path, " word" * (prompt_tokens - thinking) + "<think>" * thinking, **fields)
    switch = {"chat_template_kwargs": {"enable_thinking": thinking}}
    frame = cluster.http.post("/tokenize", json={"messages": [user("a")], **switch}).json()["count"]
    text = "a" + " word" * (prompt_tokens - frame)
    return body_for(path, text, **switch, **fields)


RULES = {
    # router, prompt tokens, request fields: (prompt tokens kept, words of thought, words of answer, cut short)
    "at the input limit": ("limited", 200, {}, (108, 0, 16, True)),
    "over the input limit": ("limited", 201, {}, "maximum context length is 200 tokens.* 201 tokens"),
    "just fits": ("free", 127, {}, (127, 0, 1, True)),
    "does not fit": ("free", 128, {}, "maximum context length is 128 tokens.* 128 tokens"),
    "fits, so is not truncated": ("limited", 120, {}, (120, 0, 8, True)),
    "truncated to leave the request's limit": ("limited", 128, {"max_tokens": 5}, (123, 0, 5, True)),
    "request's limit": ("limited", 30, {"max_tokens": 4}, (30, 0, 4, True)),
    "server's limit": ("limited", 30, {"max_tokens": 99, "thinking": True}, (30, 6, 13, True)),
    "context left": ("free", 100, {"max_tokens": 99}, (100, 0, 28, True)),
    "request's thinking budget": ("limited", 30, {"thinking": True, "reasoning_max_tokens": 2}, (30, 2, 16, True)),
    "server's thinking budget": ("limited", 30, {"thinking": True, "reasoning_max_tokens": 9}, (30, 6, 13, True)),
    "no thinking": ("free", 30, {"thinking": True, "reasoning_max_tokens": 0, "max_tokens": 5}, (30, 0, 4, True)),
    "all thinking": ("free", 30, {"thinking": True, "reasoning_max_tokens": 9, "max_tokens": 5}, (30, 5, 0, True)),
    "request's response budget": ("limited", 30, {"thinking": True, "response_max_tokens": 2}, (30, 6, 2, True)),
    "server's response budget": ("limited", 30, {"response_max_tokens": 18}, (30, 0, 16, True)),
    "no minimum": ("free", 30, {"says": EOS}, (30, 0, 0, False)),
    "server's minimum": ("limited", 30, {"says": EOS, "min_tokens": 1}, (30, 0, 3, False)),
    "request's minimum": ("limited", 30, {"says": EOS, "min_tokens": 5}, (30, 0, 5, False)),
    "server's minimum over the limit": ("limited", 30, {"max_tokens": 2}, "at least 3 tokens.* only 2"),
    "request's minimum over the limit": ("limited", 30, {"min_tokens": 21}, "at least 21 tokens.* only 20"),
}


@pytest.mark.parametrize("path", ENDPOINTS)
@pytest.mark.parametrize("rule", RULES)
def test_rule(routers, rule, path):
    router, prompt_tokens, fields, expected = RULES[rule]
    response = routers[router].http.post(path, json=request_for(routers[router], path, prompt_tokens, **fields))
    if isinstance(expected, str):
        assert response.status_code == 400
        assert re.search(expected, response.json()["error"]["message"])
        return
    answer = answer_of(path, response.raise_for_status().json())
    thought, text = answer.thought, answer.text
    if path == COMPLETIONS and fields.get("thinking"):
        thought, _, text = text.partition("</think>")
    assert (answer.prompt_tokens, thought.count(" word"), text.count(" word"), answer.cut) == expected
    gone = prompt_tokens - answer.prompt_tokens
    assert answer.truncated_tokens == int(response.headers.get("x-truncated-tokens", 0)) == gone


def test_a_thought_that_the_model_opens_has_a_budget(routers):
    body = body_for(CHAT, "Hi", logit_bias={THINK: 100}, return_token_ids=True)
    reply = routers["limited"].http.post(CHAT, json=body).json()
    assert reply["choices"][0]["token_ids"][:9] == [THINK] * 7 + [END_THINK, THINK]
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 6


def test_a_grammar_applies_after_the_thought(routers):
    body = request_for(routers["limited"], CHAT, 30, thinking=True, structured_outputs={"regex": "[0-9]{3}"})
    answer = answer_of(CHAT, routers["limited"].http.post(CHAT, json=body).json())
    assert (answer.thought, answer.text.isdigit(), len(answer.text), answer.cut) == (" word" * 6, True, 3, False)


def test_budgets_survive_preemption(routers):
    free = routers["free"]
    body = request_for(free, COMPLETIONS, 20, thinking=True, reasoning_max_tokens=70, response_max_tokens=30)
    before = sum(worker["preemptions"] for worker in free.workers())
    body["prompt"] = [letter + body["prompt"] for letter in "abcd"]  # equal prompts would share their blocks
    texts = [choice["text"] for choice in free.http.post(COMPLETIONS, json=body).json()["choices"]]
    assert texts == [" word" * 70 + "</think>" + " word" * 30] * 4
    wait_for(lambda: sum(worker["preemptions"] for worker in free.workers()) > before)


def test_responses_can_ask_for_truncation_or_forbid_it(routers):
    for router, truncation, status in [("free", "auto", 200), ("limited", "disabled", 400)]:
        body = request_for(routers[router], RESPONSES, 150, truncation=truncation)
        assert routers[router].http.post(RESPONSES, json=body).status_code == status


@pytest.fixture(scope="module")
def truncating():
    return Offline(SMALL_MODEL, truncate_prompt_tokens=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=7), context=st.integers(40, 160))
def test_a_chat_loses_its_oldest_turns_and_then_the_front_of_its_last(truncating, lengths, context):
    system = {"role": "system", "content": "Be brief."}
    turns = [
        [user(f"Q{n}" + " word" * words + " 끝"), {"role": "assistant", "content": f"A{n}"}]
        for n, words in enumerate(lengths)
    ]
    del turns[-1][1]
    prompts = [truncating.request(messages=[system, *chain(*turns[first:])]).prompt for first in range(len(turns))]
    job = truncating.job(context, messages=[system, *chain(*turns)])
    prompt, limit = job.requests[0].prompt, context - context // 4
    assert job.truncated_tokens == len(prompts[0]) - len(prompt)
    if len(prompts[0]) < context:
        assert prompt == prompts[0]
    elif len(prompts[-1]) <= limit:
        assert prompt == next(whole for whole in prompts if len(whole) <= limit)
    else:
        head, text = truncating.decode(prompt).split("user\n")
        assert head == "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>"
        assert truncating.decode(prompts[-1]).endswith(text)
        assert limit - 2 <= len(prompt) <= limit


def test_a_system_message_is_never_cut(truncating):
    with pytest.raises(ApiError, match="maximum context length is 64"):
        truncating.job(64, messages=[{"role": "system", "content": " word" * 99}, user("Hi")])


def test_a_raw_prompt_keeps_its_end_and_its_bos(tmp_path):
    model = Offline(write_sentencepiece(tmp_path, metaspace=True), truncate_prompt_tokens=True)
    assert model.job(16, prompt=[1, *range(100, 140)]).requests[0].prompt == [1, *range(129, 140)]
    assert model.job(16, prompt=[*range(100, 140)], max_tokens=0).requests[0].prompt == [*range(124, 140)]


def test_the_shipped_file_loads_and_impossible_limits_do_not():
    shipped = ServingLimitsConfig(**yaml.safe_load((files("splitserve.configs") / "limits.yaml").read_text()))
    assert list(shipped.model_dump().values()) == [1024, 512, 512, 1, 4096, True]
    for wrong in ({"max_completion_tokens": 0}, {"max_completion_tokens": 4, "min_completion_tokens": 5}):
        with pytest.raises(pydantic.ValidationError):
            ServingLimitsConfig(**wrong)
