"""Sampling rules, budgets and grammars, through the engine."""

import json
import re
import shutil
from collections import Counter

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace
from tokenizers import Tokenizer

from splitserve.engine.protocol.request import Request, Sampling, Thinking
from support.engines import Engines

PROMPT = list(range(100, 140))
START, END, NEWLINE, EOS = 10, 11, 198, 2
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def engines(tiny_model):
    with Engines(tiny_model, split=True) as engines:
        yield engines


@pytest.fixture(scope="module")
def decode(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json")).decode


def reply(engines, max_tokens=12, sampling=GREEDY, **fields):
    """Also checks that resuming from each of its tokens gives the same reply."""
    request = Request("reply", PROMPT, max_tokens, sampling, **fields)
    (whole,) = engines.run(request)
    resumed = engines.finish([engines.submit(request, whole.tokens[:cut]) for cut in range(len(whole.tokens) + 1)])
    assert {(tuple(result.tokens), result.finish) for result in resumed} == {(tuple(whole.tokens), whole.finish)}
    return whole


def wanting(*tokens):
    return Sampling(temperature=0, logit_bias={token: 100 - 30 * rank for rank, token in enumerate(tokens)})


@pytest.mark.parametrize("max_tokens", [0, 1, 2])
def test_exact_counts(engines, max_tokens):
    result = reply(engines, max_tokens)
    assert (len(result.tokens), result.finish) == (max_tokens, "length")


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
def test_a_stop_id_waits_for_min_tokens(engines, min_tokens):
    result = reply(engines, sampling=wanting(EOS, 50), stop_ids=[EOS], min_tokens=min_tokens)
    assert (result.tokens, result.finish) == ([50] * min_tokens + [EOS], "stop")


def test_seed_and_choice_each_change_the_draw(engines):
    samplings = [Sampling(seed=1), Sampling(seed=2), Sampling(seed=1, choice=1), Sampling(seed=2**63 - 1)]
    assert len({tuple(reply(engines, sampling=sampling).tokens) for sampling in samplings}) == 4


def test_penalties_follow_the_formula_and_leave_logprobs_raw(engines):
    bias = dict.fromkeys([50, 60, 70], 100.0)
    sampling = Sampling(temperature=0, presence_penalty=1.5, frequency_penalty=0.7, logit_bias=bias)
    result = reply(engines, 20, sampling, logprobs=0)
    counts = Counter()
    for position, token in enumerate(result.tokens):
        probes = [Request("raw", PROMPT + result.tokens[:position] + [t], 0, prompt_logprobs=0) for t in bias]
        raw = {t: probe.prompt_logprobs[-1].value for t, probe in zip(bias, engines.run(*probes), strict=True)}
        assert token == max(bias, key=lambda t: raw[t] - 1.5 * (counts[t] > 0) - 0.7 * counts[t])
        assert result.logprobs[position].value == raw[token]
        counts[token] += 1


@pytest.mark.parametrize("budget", [0, 1, 4])
@pytest.mark.parametrize("opened", [True, False])
def test_a_thought_is_closed_at_its_budget(engines, budget, opened):
    thinking = Thinking(START, END, [NEWLINE, END, NEWLINE], opened, budget)
    result = reply(engines, 20, wanting(START), thinking=thinking, response_max_tokens=3)
    assert result.tokens == [START] * (budget + (not opened)) + thinking.closing + [START] * 3
    assert result.finish == "length"


def test_the_response_budget_counts_from_the_answer(engines):
    thinking = Thinking(START, END, [END], open=False, budget=5)
    assert reply(engines, sampling=wanting(50), thinking=thinking, response_max_tokens=2).tokens == [50, 50]
    ended = reply(engines, sampling=wanting(END), thinking=replace(thinking, open=True), response_max_tokens=2)
    assert ended.tokens == [END] * 3


def test_a_schema_is_followed(engines, decode):
    properties = {"ok": {"type": "boolean"}, "size": {"enum": ["small", "large"]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
    result = reply(engines, 60, Sampling(seed=4), grammar=grammar, stop_ids=[EOS])
    assert (list(json.loads(decode(result.tokens))), result.finish) == (["ok", "size"], "stop")


def test_a_grammar_may_stop_only_where_it_is_satisfied(engines, decode):
    result = reply(engines, sampling=wanting(EOS), grammar=LLMatcher.grammar_from_regex("[0-9]{3,}"), stop_ids=[EOS])
    assert re.fullmatch("[0-9]{3}", decode(result.tokens)) and result.tokens[-1] == EOS


def test_a_grammar_works_when_the_tokenizer_has_a_token_that_the_model_lacks(tiny_model, tmp_path, decode):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(file))
    with Engines(file.parent) as engines:
        assert decode(reply(engines, grammar=LLMatcher.grammar_from_regex("yes"), stop_ids=[EOS]).tokens) == "yes"


def test_a_grammar_applies_after_the_thought(engines, decode):
    fields = dict(grammar=LLMatcher.grammar_from_regex("yes|no"), stop_ids=[EOS])
    result = reply(engines, sampling=wanting(EOS, START), thinking=Thinking(START, END, [END], False, 3), **fields)
    assert result.tokens[:5] == [START] * 4 + [END] and decode(result.tokens[5:]) in ("yes", "no")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(prompt=[49152]), "vocabulary"),
        (dict(stop_ids=[2**30]), "vocabulary"),
        (dict(sampling=Sampling(logit_bias={50000: 1})), "vocabulary"),
        (dict(max_tokens=500), "maximum context length"),
        (dict(grammar=LLMatcher.grammar_from_regex("(")), "grammar"),
    ],
)
def test_a_bad_request_fails_alone(engines, fields, cause):
    good = Request("good", PROMPT, 8, GREEDY)
    bad, beside = engines.run(replace(good, **fields), good)
    assert bad.finish == "error" and cause in bad.error
    assert (len(beside.tokens), beside.finish) == (8, "length")


def test_lower_priority_numbers_run_first(tiny_model):
    with Engines(tiny_model, max_num_seqs=1) as engines:
        late, first, second = (engines.submit(Request("p", PROMPT, 3, priority=p)) for p in (1, -1, -1))
        for ticket, unfinished in [(first, [second, late]), (second, [late])]:
            engines.finish([ticket])
            assert not any(engines.results[other].tokens for other in unfinished)
