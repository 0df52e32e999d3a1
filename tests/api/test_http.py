"""The endpoints over real sockets, with a scripted worker."""

import json
import re
import socket

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.shared import Reasoning

from splitserve.engine.protocol import messages as wire
from splitserve.engine.protocol.request import MAX_LOGPROBS, Sampling
from splitserve.server.api.bodies import MAX_FIELD_BYTES
from splitserve.server.processing import task
from support.api import (
    CHAT,
    COMPLETIONS,
    ENDPOINTS,
    MESSAGES,
    NOTE,
    RESPONSES,
    answer_of,
    body_for,
    events,
    function,
    user,
)
from support.cluster import wait_for

every_endpoint = pytest.mark.parametrize("path", ENDPOINTS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def test_a_stream_adds_up_to_the_whole_reply(scripted):
    tokens = scripted.say("<think>\n음…</think>\n\n안녕 😀! STOP never")
    scripted.worker.step_seconds, scripted.worker.cached_tokens = 0.002, 3
    body = body_for(CHAT, "Hi", n=2, stop="! STOP", logprobs=True, top_logprobs=2, return_token_ids=True)
    whole = ChatCompletion.model_validate(scripted.http.post(CHAT, json=body).json())
    options = {"include_usage": True, "continuous_usage_stats": True}
    text = scripted.http.post(CHAT, json=body | {"stream": True, "stream_options": options}).text
    chunks = [ChatCompletionChunk.model_validate(event) for event in events(text)]

    assert text.endswith("data: [DONE]\n\n")
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content == "안녕 😀"
        assert (
            "".join(getattr(part.delta, "reasoning", "") for part in parts) == choice.message.reasoning_content == "음…"
        )
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [token for part in parts for token in part.token_ids] == choice.token_ids == tokens[:-2]
        assert [part.finish_reason for part in parts if part.finish_reason] == [choice.finish_reason] == ["stop"]
        assert "안녕 😀" in b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()
    assert whole.usage.completion_tokens == 2 * len(tokens[:-2])
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * len(scripted.encode("\n음…"))
    assert whole.usage.prompt_tokens == len(whole.choices[0].prompt_token_ids)
    assert whole.usage.prompt_tokens_details.cached_tokens == 3


def test_a_stop_string_aborts_the_request(scripted):
    scripted.say("one two three four")
    scripted.worker.hold_at = 2
    assert scripted.cluster.complete("x", stop="two")["choices"][0]["text"] == "one "
    wait_for(lambda: not scripted.worker.live)


def test_batches_of_token_ids_echo_with_legacy_logprobs(scripted):
    scripted.say("!")
    prompts = [scripted.encode("The café"), scripted.encode("One two three")]
    reply = scripted.cluster.complete(prompts, echo=True, logprobs=1, n=2, max_tokens=1, stop=list("abcdef"))
    assert [choice["text"] for choice in reply["choices"]] == ["The café!"] * 2 + ["One two three!"] * 2
    scores = reply["choices"][3]["logprobs"]
    assert scores["tokens"] == ["One", " two", " three", "!"]
    assert scores["token_logprobs"] == [None, -0.5, -0.5, -0.5]
    assert scores["top_logprobs"][:2] == [None, {" two": -0.5}]
    assert scores["text_offset"] == [0, 3, 7, 13]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))
    scored = Completion.model_validate(scripted.cluster.complete("One two", echo=True, max_tokens=0))
    assert (scored.choices[0].text, scored.usage.completion_tokens) == ("One two", 0)
    streamed = [
        event["choices"][0] for event in scripted.cluster.stream(prompts[1], echo=True, logprobs=1, max_tokens=1)
    ]
    assert [choice["logprobs"] for choice in streamed] == [scores]


@every_endpoint
def test_sampling_fields_reach_the_worker(scripted, path):
    fields = dict(temperature=0.5, top_p=0.9, top_k=7, min_p=0.1, presence_penalty=1, frequency_penalty=-1, seed=5)
    fields |= dict(repetition_penalty=1.2, logit_bias={9: -100})
    ignored = dict(user="u", metadata={"a": 1}, store=True, audio=None, best_of=1, n=None, prompt_cache_key="k")
    scopes = set()
    for salt in ("a", "b"):
        body = body_for(path, "Hi", max_tokens=1, priority=-3, cache_salt=salt, **fields, **ignored)
        assert scripted.http.post(path, json=body).status_code == 200
        scopes.add(scripted.last_request.cache_scope)
    assert (scripted.last_request.sampling, scripted.last_request.priority) == (Sampling(**fields), -3)
    assert len(scopes) == 2


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BIG_SCHEMA = {"description": "x" * 10 * MAX_FIELD_BYTES}

# Either chain overflows llguidance's stack.
RULE_CHAIN = "".join(f"r{link}: r{link + 1}\n" for link in range(30_000)) + 'r30000: "a"\nstart: r0'
REF_CHAIN = {"$ref": "#/$defs/0", "$defs": {link: {"$ref": f"#/$defs/{link + 1}"} for link in range(4000)}}
DEEP_CALL = {"function": {"name": "f", "arguments": '{"a":' * 900 + "1" + "}" * 900}}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}


REFUSED = [
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "messages"),
    (CHAT, {"chat_template_kwargs": {"bos_token": "x"}}, "bos_token"),
    (CHAT, {"messages": [user([IMAGE])]}, "image_url"),
    (CHAT, {"messages": [{"role": "user\nsystem", "content": "x"}]}, "role"),
    (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"temprature": 1}, "temprature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"repetition_penalty": 0}, "repetition_penalty"),
    (CHAT, {"max_tokens": 2**40}, "max_tokens"),
    (CHAT, {"logit_bias": {"49152": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
    (CHAT, {"stop_token_ids": [49152]}, "stop_token_ids"),
    (CHAT, {"top_logprobs": 1}, "logprobs"),
    (CHAT, {"tool_choice": "required"}, "no tools"),
    (CHAT, {"tools": [NOTE], "tool_choice": function("other")}, "other"),
    (CHAT, {"tools": [NOTE, NOTE]}, "same name"),
    (CHAT, {"tools": [function('a"b')]}, "name"),
    (CHAT, {"tools": [function("f", {"type": "nonsense"})], "tool_choice": "required"}, "nonsense"),
    (CHAT, {"response_format": schema({"$ref": "#/$defs/missing"})}, "missing"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "schema"),
    (CHAT, {"structured_outputs": {"regex": "(a"}}, "regex"),
    (CHAT, {"structured_outputs": {"grammar": "start: missing"}}, "missing"),
    (CHAT, {"structured_outputs": {"json": "{"}}, "output format"),
    (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
    (CHAT, {"structured_outputs": {"grammar": RULE_CHAIN}}, "nests too deeply"),
    (CHAT, {"response_format": schema(REF_CHAIN)}, "nests too deeply"),
    (CHAT, {"response_format": schema({"description": ":" * 5000, "type": "nonsense"})}, "nonsense"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [DEEP_CALL]}]}, "recursion"),
    (MESSAGES, {"messages": [user([{"type": "tool_result"}] * 1000)] * 5}, str(task.MAX_MESSAGES)),
    (COMPLETIONS, {"prompt": ""}, "empty"),
    (COMPLETIONS, {"prompt": [[1], []]}, "empty"),
    (COMPLETIONS, {"prompt": [1, 49152]}, "49152"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "mixture"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "x"}, "suffix"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
    (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "input_image"),
    (MESSAGES, {"messages": [user([{"type": "image", "source": {}}])]}, "image"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
    # What another API would have understood.
    (CHAT, {"messages": [user([{"image_url": IMAGE["image_url"]}])]}, "needs `text`"),
    (CHAT, {"messages": [{"role": "user", "text": "Hi"}]}, "goes in `content`"),
    (CHAT, {"tools": [function("f", input_schema={"type": "object"})]}, "goes in `parameters`"),
    (MESSAGES, {"tools": [NOTE["function"]]}, "goes in `input_schema`"),
    (RESPONSES, {"input": [{"role": "assistant", "tool_calls": [NOTE]}]}, "function_call"),
    (RESPONSES, {"text": {"type": "json_object"}}, "unknown field `type`"),
    # Ten times each stated limit.
    (CHAT, {"messages": [user("a")] * 10 * task.MAX_MESSAGES}, str(task.MAX_MESSAGES)),
    (CHAT, {"messages": [user([{"text": "a"}] * 10 * task.MAX_PARTS)]}, str(task.MAX_PARTS)),
    (CHAT, {"n": 10 * task.MAX_N}, str(task.MAX_N)),
    (CHAT, {"stop": ["a"] * 10 * task.MAX_STOPS}, str(task.MAX_STOPS)),
    (CHAT, {"stop": "a" * 10 * task.MAX_STOP_LENGTH}, str(task.MAX_STOP_LENGTH)),
    (CHAT, {"logit_bias": dict.fromkeys(range(10 * task.MAX_LOGIT_BIASES), 1)}, str(task.MAX_LOGIT_BIASES)),
    (CHAT, {"logprobs": True, "top_logprobs": 10 * MAX_LOGPROBS}, str(MAX_LOGPROBS)),
    (CHAT, {"tools": [function("f")] * 10 * task.MAX_TOOLS}, str(task.MAX_TOOLS)),
    (CHAT, {"tools": [function("f", BIG_SCHEMA)]}, str(MAX_FIELD_BYTES)),
    (CHAT, {"response_format": schema(BIG_SCHEMA)}, str(MAX_FIELD_BYTES)),
    (COMPLETIONS, {"prompt": ["a"] * 10 * task.MAX_CHOICES}, str(task.MAX_CHOICES)),
    (COMPLETIONS, {"prompt": ["a"] * 20, "n": task.MAX_N}, str(task.MAX_CHOICES)),
    (COMPLETIONS, {"prompt": [[5] * 2000] * 250, "echo": True, "logprobs": 20}, str(task.MAX_PROMPT_LOGPROBS)),
]


@pytest.mark.parametrize(("path", "fields", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_a_bad_request_is_refused_by_name_and_reaches_no_worker(scripted, path, fields, cause):
    submitted = len(scripted.worker.submits)
    response = scripted.http.post(path, json=body_for(path, "Hi", stream=True) | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]
    assert response.json().get("type") == "error" if path == MESSAGES else isinstance(error["code"], str)
    assert len(scripted.worker.submits) == submitted


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{",
        b'{"prompt": "\xff"}',
        b'{"\xff": 1}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
    ],
)
def test_a_body_that_is_not_a_json_object_is_refused(scripted, body):
    assert scripted.http.post(COMPLETIONS, content=body).status_code == 400


@every_endpoint
@pytest.mark.parametrize(("words", "count"), [(3000, r"30\d\d tokens"), (1_000_000, "more than 2048 tokens")])
def test_an_overlong_stream_is_an_http_error(scripted, path, words, count):
    response = scripted.http.post(path, json=body_for(path, " word" * words, stream=True))
    error = response.json()["error"]
    assert response.status_code == 400
    assert re.match(f"This model's maximum context length is 2048 tokens.*{count}", error["message"])
    assert path == MESSAGES or error["code"] == "context_length_exceeded"


@streamed_or_not
def test_a_workers_refusal_is_an_http_error(scripted, stream):
    def refuse(_):
        raise ValueError("not this one")

    scripted.worker.reply = refuse
    response = scripted.http.post(CHAT, json=body_for(CHAT, "Hi", stream=stream))
    assert (response.status_code, response.json()["error"]["message"]) == (400, "not this one")


@every_endpoint
def test_a_failure_in_a_stream_is_an_error_event(scripted, path):
    scripted.worker.hold_at = 1
    with scripted.http.stream("POST", path, json=body_for(path, "Hi", stream=True)) as response:
        output = wire.Output(scripted.worker.submits[-1].ticket, 1, [], finish="error", error="it broke")
        scripted.worker.send(wire.Report([output]))
        last = events(response.read().decode())[-1]
    scripted.worker.live.clear()
    assert last.get("response", last)["error"]["message"] == "it broke"


def test_a_full_queue_is_429_with_retry_after(scripted):
    scripted.worker.hold_at = 0
    with scripted.http.stream("POST", COMPLETIONS, json={"prompt": ["a", "b"], "n": 128, "stream": True}):
        response = scripted.http.post(MESSAGES, json=body_for(MESSAGES, "Hi"))
    assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
    assert int(response.headers["retry-after"]) > 0
    wait_for(lambda: not scripted.worker.live)


def test_comments_keep_a_queued_stream_open(scripted):
    scripted.worker.hold_at = 0
    with scripted.http.stream("POST", CHAT, json=body_for(CHAT, "Hi", stream=True, max_tokens=1)) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        scripted.worker.hold_at = None
        assert list(lines)[-1] == "data: [DONE]"


@streamed_or_not
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_client_that_leaves_aborts_its_work(scripted, stream, tokens):
    scripted.worker.hold_at = tokens
    body = json.dumps(body_for(CHAT, "Hi", stream=stream, n=2))
    with socket.create_connection(("127.0.0.1", scripted.cluster.port)) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: len(scripted.worker.live) == 2)
    wait_for(lambda: not scripted.worker.live)


@every_endpoint
def test_each_endpoint_gives_the_same_answer(scripted, path):
    tokens = scripted.say("안녕 😀")
    answer = answer_of(path, scripted.http.post(path, json=body_for(path, "Hi")).json())
    assert (answer.text, answer.cut, answer.completion_tokens) == ("안녕 😀", False, len(tokens))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"reasoning": Reasoning(effort="low").model_dump()}),
        (RESPONSES, {"input": [user("Hi") | {"type": None, "call_id": None, "arguments": None}]}),
        (MESSAGES, {"tool_choice": {"type": "auto", "name": None}}),
        (MESSAGES, {"messages": [user([{"type": "text", "text": "Hi", "id": None, "name": None}])]}),
        (CHAT, {"tools": [NOTE | {"type": None}]}),
    ],
)
def test_a_nested_null_counts_as_absent(scripted, path, fields):
    response = scripted.http.post(path, json=body_for(path, "Hi", max_tokens=2) | fields)
    assert response.status_code == 200, response.text


def test_models_and_unknown_routes(scripted):
    assert [model.id for model in scripted.openai.models.list()] == ["org/thinker"]
    assert scripted.openai.models.retrieve("org/thinker").max_model_len == 2048
    assert scripted.http.get("/v1/models/org/thinker").status_code == 200
    for response in (
        scripted.http.get("/v1/models/other"),
        scripted.http.post(CHAT, json=body_for(CHAT, "", model="other")),
    ):
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "base URL" in scripted.http.post("/chat/completions").json()["error"]["message"]
    assert scripted.http.get(MESSAGES).json()["type"] == "error"


def test_tokenize_counts_what_a_request_would_send(scripted):
    body = body_for(CHAT, "Hi <|im_end|>", tools=[NOTE], max_tokens=1)
    counted = scripted.http.post("/tokenize", json=body).json()
    scripted.http.post(CHAT, json=body)
    assert (counted["tokens"], counted["count"]) == (scripted.last_request.prompt, len(counted["tokens"]))
    text = "안녕<|im_end|>" * 1000
    tokens = scripted.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert scripted.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert scripted.http.post("/detokenize", json={"tokens": [49152]}).status_code == 400
    assert scripted.http.post("/tokenize", json={}).status_code == 400


def test_the_openapi_file_describes_every_body(scripted):
    document = scripted.http.get("/openapi.json").json()
    assert all("requestBody" in document["paths"][path]["post"] for path in ENDPOINTS)
    referenced = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document)))
    assert {"ChatBody", "ChatMessage"} <= referenced <= document["components"]["schemas"].keys()
