"""Each tool format is read back from what its own template writes, and its grammar allows only what parses."""

import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from splitserve.server.errors import ApiError
from support.api import FORECAST, NOTE, Forecast, function, user
from support.chat_models import TEMPLATES

FORMATS = [*TEMPLATES, "smol"]
ASK = dict(messages=[user("Rain?")], tools=[FORECAST, NOTE, function("ping")], parallel_tool_calls=True)
CALLS = [
    ("forecast", {"place": {"city": "서울 }", "zone": "north"}, "days": None, "metric": True}),
    ("note", {"text": '12 "{\\\n<b'}),
    ("note", {"text": "12"}),
    ("ping", {}),
]


def written(model, calls, content=""):
    """The tokens of the assistant's turn, as the model's template writes these calls."""
    listed = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
    message = {"role": "assistant", "content": content, "tool_calls": listed}
    text = model.decode(model.request(messages=[message], add_generation_prompt=False).prompt)
    return model.encode(text.rpartition("assistant\n")[2].rstrip())


def calls_of(choice):
    pieces = [piece.text for piece in choice.pieces if piece.kind in ("call", "arguments")]
    return [(name, json.loads(arguments)) for name, arguments in zip(pieces[::2], pieces[1::2], strict=True)]


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize("name", FORMATS)
def test_calls_are_read_back(offline, name, step):
    model, content = offline(name), "" if name == "llama" else "Let me see."
    choice = model.read(model.job(**ASK), written(model, CALLS, content), step=step)
    assert (calls_of(choice), choice.text().rstrip(), choice.ending) == (CALLS, content, "tool_calls")


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_call_never_looks_complete(offline, name):
    model = offline(name)
    job, tokens = model.job(**ASK), written(model, CALLS[:1])
    whole = model.read(job, tokens).text("arguments")
    seen = set()
    for length in range(1, len(tokens)):
        at_the_limit, at_eos = (model.read(job, tokens[:length], ending) for ending in ("length", "stop"))
        assert at_the_limit.ending == "length"
        assert (at_eos.ending == "tool_calls") == (at_eos.text("arguments") == whole)
        seen.add(at_the_limit.text("arguments"))
    assert all(whole.startswith(arguments) for arguments in seen)
    assert len(seen) > 4, "the arguments did not stream"


@pytest.mark.parametrize("name", FORMATS)
def test_one_call_ends_the_reply_unless_calls_may_be_parallel(offline, name):
    model = offline(name)
    choice = model.read(model.job(**ASK | {"parallel_tool_calls": False}), written(model, CALLS), "length")
    assert (calls_of(choice), choice.text(), choice.ending) == (CALLS[:1], "", "tool_calls")
    unsaid = model.read(model.job(**ASK | {"parallel_tool_calls": None}), written(model, CALLS))
    assert calls_of(unsaid) == (CALLS[:1] if name in ("smol", "llama") else CALLS)


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ('<tool_call>{"arguments": {"text": "a"}, "name": "note"}</tool_call>', [("note", {"text": "a"})]),
        ('<tool_call>{"name": "note", "arguments": "{\\"text\\": \\"a\\"}"}', [("note", {"text": "a"})]),
        ('<tool_call>{"type": "function", "function": "note", "parameters": {"text": "a"}}', [("note", {"text": "a"})]),
        ('<tool_call>{"function": {"name": "note", "arguments": {"text": "a"}}}', [("note", {"text": "a"})]),
        ('\n<tool_call>\n{"name": "ping"}\n</tool_call>\n', [("ping", {})]),
        ('<tool_call>{"name": "ping", "arguments": {}, "id": {"a": "}"}}</tool_call>', [("ping", {})]),
    ],
)
def test_untidy_calls(offline, reply, calls):
    model = offline("smol")
    choice = model.read(model.job(**ASK), model.encode(reply))
    assert (calls_of(choice), choice.text(), choice.ending) == (calls, "", "tool_calls")


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"$ref": "#/$defs/Code"}, ["1"]),
        ({"const": "2024"}, ["2024"]),
        ({"type": ["null", "string"]}, ["94107", None, "None of it", "N"]),
        ({"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "string"}]}, ["1.10", "None"]),
        ({"type": ["integer", "string"]}, [1, "a"]),
        ({"$ref": "#/properties/p"}, [1]),
    ],
)
def test_an_xml_value_takes_its_type_from_the_schema(offline, schema, values, step):
    model, calls = offline("xml"), [("f", {"p": value}) for value in values]
    tool = function("f", {"properties": {"p": schema}, "$defs": {"Code": {"enum": ["1", "2"]}}})
    assert calls_of(model.read(model.job(**ASK | {"tools": [tool]}), written(model, calls), step=step)) == calls


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_call_can_be_sent_back(offline, name):
    model, call = offline(name), {"function": {"name": "note", "arguments": '{"text": "Par'}}
    assert "Par" in model.decode(model.request(messages=[{"role": "assistant", "tool_calls": [call]}]).prompt)


NOT_CALLS = ["<tool_call>", "</tool_call>", "<tool_", "[TOOL_CALLS]", "[ARGS]", "<function=", '"name"', '"arguments"']


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(["smol", "llama", "mistral-array"]),
    text=st.lists(st.sampled_from([*NOT_CALLS, '"unknown"', *'{}[]":,> \na\\']), min_size=1).map("".join),
)
def test_text_that_names_no_tool_comes_through_unchanged(offline, name, text):
    model = offline(name)
    choice = model.read(model.job(**ASK, skip_special_tokens=False), model.encode(text))
    assert (choice.text(), choice.ending) == (text, "stop")


def matcher_for(model, job):
    return LLMatcher(model.processor.vocabulary.for_grammars, job.requests[0].grammar, log_level=0)


def random_reply(model, job, seed):
    """What a model that knows nothing would write under the job's grammar."""
    matcher, choose, tokens = matcher_for(model, job), random.Random(seed).choice, []
    while not matcher.is_stopped():
        tokens.append(int(choose(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)))))
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
        assert len(tokens) < 5000
    return tokens


@pytest.mark.parametrize("choice", ["required", function("forecast")])
@pytest.mark.parametrize("name", FORMATS)
def test_forced_calls_always_parse_and_follow_the_schema(offline, name, choice):
    model = offline(name)
    job = model.job(**ASK, tool_choice=choice, stop=["a", '"'])
    for seed in range(3):
        reply = model.read(job, random_reply(model, job, seed))
        assert (reply.ending, reply.text()) == ("tool_calls", "")
        assert choice == "required" or [tool for tool, _ in calls_of(reply)] == ["forecast"]
        for tool, arguments in calls_of(reply):
            if tool == "forecast":
                Forecast.model_validate(arguments, strict=True)
            else:
                assert arguments.keys() <= ({"text"} if tool == "note" else set())


def allows(model, job, tokens):
    matcher = matcher_for(model, job)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", ["hermes", "smol", "llama", "mistral-array", "mistral-named"])
def test_a_strict_tool_is_optional_but_its_arguments_are_not(offline, name):
    model = offline(name)
    job = model.job(**ASK | {"tools": [function("note", NOTE["function"]["parameters"], strict=True)]})

    def call(arguments):
        return [token for token in written(model, [("note", arguments)] * 2) if token not in (2, 9)]

    assert allows(model, job, model.encode("No need,\nthanks."))
    assert allows(model, job, call({"text": "a"}))
    assert not allows(model, job, call({"text": 1}))


def test_an_untrained_model_is_held_to_the_schemas_that_can_be_enforced(offline):
    model, loose = offline("smol"), function("f", {"properties": {"a": {"type": "nonsense"}}})
    assert not allows(model, model.job(**ASK), model.encode('Sure. <tool_call>\n{"name": "other"}'))
    job, call = model.job(**ASK | {"tools": [loose]}), '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    assert allows(model, job, model.encode(call % '{"a": 1}'))
    assert not allows(model, job, model.encode(call % '{"a": ...}'))
    assert offline("hermes").request(**ASK).grammar is None


@pytest.mark.parametrize("keyword", [{"format": "uuid4"}, {"pattern": "^(?!a)"}, {"not": {"const": "a"}}])
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(offline, keyword):
    model, schema = offline("smol"), {"properties": {"a": {"type": "string"} | keyword}}
    call = '<tool_call>\n{"name": "f", "arguments": {"a": %s}}\n</tool_call>'
    for choice in ("auto", "required"):
        job = model.job(**ASK | {"tools": [function("f", schema)]}, tool_choice=choice)
        assert allows(model, job, model.encode(call % '"b"')) and not allows(model, job, model.encode(call % 1))
    with pytest.raises(ApiError, match="Cannot enforce") as refusal:
        model.job(**ASK | {"tools": [function("f", schema, strict=True)]})
    assert "%json" not in refusal.value.message


def test_tools_and_an_output_format_allow_either(offline):
    model = offline("hermes")
    job = model.job(**ASK, response_format={"type": "json_object"})
    assert allows(model, job, model.encode('{"a": 1}'))
    assert allows(model, job, written(model, CALLS[3:])[:-1])
    assert not allows(model, job, model.encode("Hello"))


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json_object": True}, '{"a": [1,2]}', '{"a":  1}'),
        ({"json": {"type": "array", "x-guidance": {"whitespace_flexible": True}}}, "[1, 2]", "[\n\n1]"),
        ({"json": {"type": "string", "format": "path"}}, '"/a"', "1"),
        ({"json": {"type": "object", "propertyNames": {"type": "string"}}}, '{"a": 1}', "[]"),
        ({"regex": r"\d"}, "7", "\u0667"),
        ({"json": '{"type": "integer"}'}, "12", "1.5"),
        ({"json": {"items": {"properties": {"a": {}}}}}, '[{"a": 1}]', '[{"a": 1, "b": 2}]'),
        ({"json": {"properties": {"a": {}}, "additionalProperties": True}}, '{"a": 1, "b": 2}', '{"a": 1,}'),
        (
            {"json": {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {"const": 2}}}]}},
            '{"a":1,"b":2}',
            '{"b":3}',
        ),
        ({"choice": [f"({number})" for number in range(2000)]}, "(1999)", "(2000)"),
        ({"regex": r"\d+/[a-c]"}, "12/b", "12/d"),
        ({"choice": ["sí", 'say "no"', "😀"]}, "😀", "say"),
        ({"grammar": 'start: "a" start "b" | "c"'}, "aacbb", "aacb"),
        ({"grammar": 'root ::= "a" [0-9]+'}, "a12", "a"),
    ],
)
def test_output_formats(offline, constraint, good, bad):
    model = offline("smol")
    job = model.job(prompt="x", structured_outputs=constraint)
    assert allows(model, job, model.encode(good))
    assert not allows(model, job, model.encode(bad))
