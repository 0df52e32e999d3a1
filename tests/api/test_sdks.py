"""The official SDKs: against a scripted worker for exact replies, and against a real model for whole round trips."""

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from support.api import CHAT, FORECAST, MESSAGES, NOTE, RESPONSES, Forecast, body_for, events, user
from support.checkpoints import SMALL_MODEL
from support.cluster import Cluster

CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "%s"}}\n</tool_call>'
REPLY = f"<think>\nPlan it.</think>\n\nOn it.{CALL % 'a 😀'}\n{CALL % 'b'}"
ARGUMENTS = ['{"text": "a 😀"}', '{"text": "b"}']
RESPONSES_TOOL = {"type": "function", **NOTE["function"]}
ANTHROPIC_TOOL = {"name": "note", "input_schema": NOTE["function"]["parameters"]}


@pytest.fixture
def agent(scripted):
    scripted.say(REPLY)
    scripted.worker.step_seconds = 0.001
    return scripted


@pytest.fixture
def replayed(agent, offline):
    """Checks that the last prompt holds the scripted reply and its two results, whichever API carried them."""

    def check():
        prompt = offline("hermes").decode(agent.last_request.prompt)
        results = "".join(f"<|im_start|>tool\nsaved {number}<|im_end|>\n" for number in range(2))
        turn = f"<|im_start|>assistant\n<think>Plan it.</think>On it.{CALL % 'a 😀'}\n{CALL % 'b'}<|im_end|>\n"
        assert " ".join(prompt.split()).endswith(" ".join(f"{turn}{results}<|im_start|>assistant".split()))

    return check


def test_chat_stream_helper_and_tool_round_trip(agent, replayed):
    ask = dict(model=agent.model, messages=[user("Note it")], tools=[NOTE])
    whole = ChatCompletion.model_validate(agent.http.post(CHAT, json=ask).json()).choices[0]
    with agent.openai.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
        assert [call.function.arguments for call in choice.message.tool_calls] == ARGUMENTS
        assert len({call.id for call in choice.message.tool_calls}) == 2

    calls = enumerate(streamed.message.tool_calls)
    results = [{"role": "tool", "tool_call_id": call.id, "content": f"saved {number}"} for number, call in calls]
    agent.openai.chat.completions.create(
        **ask | {"messages": [user("Note it"), streamed.message.model_dump(), *results]}
    )
    replayed()


def test_responses_stream_helper_and_tool_round_trip(agent, replayed):
    ask = dict(model=agent.model, input=[user("Note it")], tools=[RESPONSES_TOOL], instructions="Be brief.")
    whole = Response.model_validate(agent.http.post(RESPONSES, json=ask).json())
    with agent.openai.responses.stream(**ask) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.output[0].content[0].text, response.output_text) == ("Plan it.", "On it.")
        assert [item.arguments for item in response.output[2:]] == ARGUMENTS
        assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 4)

    calls = enumerate(streamed.output[2:])
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": f"saved {n}"} for n, c in calls]
    items = [item.model_dump(warnings=False) for item in streamed.output]
    agent.openai.responses.create(**ask | {"input": [user("Note it"), *items, *results]})
    replayed()


@pytest.mark.parametrize(("limit", "status"), [(500, "completed"), (25, "incomplete")])
def test_responses_events_validate_and_add_up(agent, limit, status):
    body = body_for(RESPONSES, "Note it", tools=[RESPONSES_TOOL], stream=True, max_tokens=limit)
    sent = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(
        events(agent.http.post(RESPONSES, json=body).text)
    )
    assert [event.sequence_number for event in sent] == list(range(len(sent)))
    assert (sent[0].type, sent[-1].type) == ("response.created", f"response.{status}")
    output = sent[-1].response.output
    assert [event.item for event in sent if event.type == "response.output_item.done"] == output
    assert (output[-1].type, output[-1].status) == ("function_call", status)
    for item in output:
        deltas = [event.delta for event in sent if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_anthropic_stream_helper_and_tool_round_trip(agent, replayed):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    ask = dict(model=agent.model, messages=[user("Note it")], tools=[ANTHROPIC_TOOL], system=system, max_tokens=500)
    whole = Message.model_validate(agent.http.post(MESSAGES, json=ask).json())
    sent = events(agent.http.post(MESSAGES, json=ask | {"stream": True}).text)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(sent)
    with agent.anthropic.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Plan it.", "On it.", "tool_use")
        assert [call.input for call in calls] == [{"text": "a 😀"}, {"text": "b"}]
    assert streamed.usage == whole.usage
    del ask["max_tokens"]
    assert agent.anthropic.messages.count_tokens(**ask).input_tokens == whole.usage.input_tokens

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"saved {n}"} for n, c in enumerate(calls)]
    ask["messages"] += [{"role": "assistant", "content": streamed.content}, user(results)]
    agent.anthropic.messages.create(**ask, max_tokens=1)
    replayed()


def test_anthropic_stops_prefills_and_budgets(scripted, offline):
    scripted.say("one, two")
    ask = dict(model=scripted.model, max_tokens=100, messages=[user("Count")])
    message = scripted.anthropic.messages.create(**ask, stop_sequences=[","])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", ",")
    scripted.anthropic.messages.create(**ask, thinking={"type": "enabled", "budget_tokens": 7})
    assert (scripted.last_request.thinking.open, scripted.last_request.thinking.budget) == (True, 7)
    scripted.anthropic.messages.create(**ask | {"messages": [user("Count"), {"role": "assistant", "content": "zero,"}]})
    assert offline("hermes").decode(scripted.last_request.prompt).endswith("assistant\nzero,")
    with pytest.raises(anthropic.NotFoundError):
        scripted.anthropic.messages.create(**ask | {"model": "other"})


@pytest.fixture(scope="module")
def real():
    with Cluster(SMALL_MODEL, flags=["--disaggregate", "always"]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(real):
    return openai.OpenAI(base_url=real.url + "/v1", api_key="none", max_retries=0)


ASK = dict(model=SMALL_MODEL, temperature=0)
WEATHER = [user("What will the weather be in Paris for the next 3 days?")]


def test_a_real_model_answers_the_same_through_every_api(real, client):
    question = [user("What is the capital of France?")]
    choice = client.chat.completions.create(**ASK, messages=question, max_completion_tokens=60).choices[0]
    assert "Paris" in choice.message.content
    with client.responses.stream(**ASK, input=question, max_output_tokens=60) as stream:
        assert "".join(e.delta for e in stream if e.type == "response.output_text.delta") == choice.message.content
    messages = anthropic.Anthropic(base_url=real.url, api_key="none").messages
    reply = messages.create(model=SMALL_MODEL, messages=question, max_tokens=60, extra_body={"temperature": 0})
    assert reply.content[0].text == choice.message.content


def test_a_real_model_fills_in_a_schema(real, client):
    parsed = client.chat.completions.parse(**ASK, messages=WEATHER, response_format=Forecast).choices[0].message.parsed
    assert isinstance(parsed, Forecast)
    assert client.responses.parse(**ASK, input=WEATHER, text_format=Forecast).output_parsed == parsed
    picked = real.complete("The sky is", structured_outputs={"choice": [" blue", " green"]}, temperature=0)
    assert (picked["choices"][0]["text"], picked["choices"][0]["finish_reason"]) == (" blue", "stop")


def test_a_real_model_makes_a_forced_call_and_reads_its_result(client):
    named = {"type": "function", "function": {"name": "forecast"}}
    choice = client.chat.completions.create(**ASK, messages=WEATHER, tools=[NOTE, FORECAST], tool_choice=named).choices[
        0
    ]
    (call,) = choice.message.tool_calls
    Forecast.model_validate_json(call.function.arguments)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"}
    reply = client.chat.completions.create(**ASK, messages=[*WEATHER, choice.message, result], max_tokens=40)
    assert "21" in reply.choices[0].message.content or "unny" in reply.choices[0].message.content
