"""`LLM` and `splitserve batch`, against a real server's answers and the OpenAI SDK's types."""

import asyncio
import fcntl
import json
import random
import shutil
import signal
import subprocess
import sys
from functools import partial

import msgspec
import numpy as np
import psutil
import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from starlette.responses import JSONResponse

from splitserve.configs.router import RouterConfig
from splitserve.server import LLM, ApiError, StartupError
from splitserve.server.cli import main
from splitserve.server.offline.local import MAX_OUTAGES, WAITING_PER_RUNNING, LocalServer
from support.api import CHAT, COMPLETIONS, MESSAGES, NOTE, RESPONSES, body_for, user
from support.cluster import SPLITSERVE, START_SECONDS, Cluster, is_running, wait_for

SETTINGS = dict(max_completion_tokens=60, input_max_tokens=600, served_model_name="tiny", kv_cache_memory="64MiB")
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
TEXTS = ["Hello", "Où est la gare ? 😀\u2028", "word " * 70]
CHAT_FIELDS = dict(seed=5, n=2, logprobs=True, top_logprobs=3, return_token_ids=True, presence_penalty=0.5)
COMPLETION_FIELDS = dict(seed=6, max_tokens=5, echo=True, logprobs=2, return_token_ids=True)
REQUESTS = [
    *[(CHAT, body_for(CHAT, text, **CHAT_FIELDS)) for text in TEXTS],
    *[(COMPLETIONS, body_for(COMPLETIONS, text, **COMPLETION_FIELDS)) for text in TEXTS],
    *[(path, body_for(path, "Hi", seed=7, model="tiny")) for path in (RESPONSES, MESSAGES)],
]
SDK_TYPES = {CHAT: ChatCompletion, COMPLETIONS: Completion, RESPONSES: Response}


def line(name, url=COMPLETIONS, body=None, **fields):
    fields = dict(custom_id=name, method="POST", url=url, body=body or {"prompt": "a", "max_tokens": 1}) | fields
    return json.dumps(fields, ensure_ascii=False).encode()


GOOD = [line(f"é{number}", *request) for number, request in enumerate(REQUESTS)]
FILLERS = [str(number) for number in range(200)]
# Each with its custom_id, its status, and words of its message.
BAD = [
    (b'{"custom_id": "cut", "url"', None, 400, "not one JSON object"),
    (b"[1]", None, 400, "Expected `object`"),
    (b'{"body": ' + b"[" * 100_000, None, 400, "not one JSON object"),
    (line("latin", body={"prompt": "é"}).decode().encode("latin-1"), None, 400, "not UTF-8"),
    (line("key", methd="POST"), "key", 400, "did you mean method?"),
    (line("field", body={"prompt": "a", "max_token": 1}), "field", 400, "did you mean max_tokens?"),
    (line("route", "/workers/x/drain"), "route", 400, "`url`"),
    (line("stream", body={"prompt": "a", "stream": True}), "stream", 400, "`stream`"),
    (line("long", body={"prompt": "word " * 700}), "long", 400, "600 tokens"),
    (line("model", MESSAGES, body_for(MESSAGES, "Hi", model="other")), "model", 404, "`tiny`"),
    (line("deep", body={"metadata": json.loads("[" * 70 + "]" * 70)}), "deep", 400, "nested"),
    (line("huge", body={"prompt": "a" * (9 << 20)}), None, 413, "max_body_size"),
]


def essence(value):
    """All of a reply but for its names, its time and what the cache happened to hold."""
    if isinstance(value, dict):
        return {
            key: essence(item) for key, item in value.items() if key not in ("id", "created", "created_at", "usage")
        }
    return list(map(essence, value)) if isinstance(value, list) else value


def batch(model, source, target):
    return ["batch", str(model), f"--input-file={source}", f"--output-file={target}", *FLAGS]


def results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


@pytest.fixture(autouse=True)
def own_signals():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="module")
def served(tiny_model):
    with Cluster(tiny_model, 0, 0, 1, FLAGS) as cluster:
        return [cluster.http.post(path, json=body).raise_for_status().json() for path, body in REQUESTS]


@pytest.fixture(scope="module")
def llm(tiny_model):
    """Made inside a running event loop, as in a notebook."""

    async def start():
        return LLM(tiny_model, **SETTINGS)

    before = set(psutil.Process().children())
    with asyncio.run(start()) as llm:
        (worker,) = set(psutil.Process().children()) - before
        yield llm
    assert not is_running(worker)
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    """A file as Notepad saves it, with bad lines among the good ones, answered by a run that is killed and another."""
    source, target = (tmp_path_factory.mktemp("batch") / name for name in ("in.jsonl", "out.jsonl"))
    lines = [*GOOD[:4], *(bad[0] for bad in BAD), *GOOD[4:], *map(line, FILLERS)]
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    command = [*SPLITSERVE, *batch(tiny_model, source, target)]
    with psutil.Popen([*command, "--max-num-seqs=2"]) as run:
        wait_for(lambda: target.exists() and target.read_bytes().count(b"\n") >= 3, START_SECONDS)
        workers = run.children()
        run.kill()
    wait_for(lambda: not any(map(is_running, workers)))
    *whole, last = target.read_bytes().splitlines(keepends=True)
    target.write_bytes(b"".join(whole) + last[: len(last) // 2])
    return source, target, subprocess.run(command, capture_output=True, text=True), b"".join(whole)


def test_llm_gives_the_servers_bits(llm, served):
    async def in_a_notebook():
        return llm.chat([[user(text)] for text in TEXTS], **CHAT_FIELDS) + llm.generate(TEXTS, **COMPLETION_FIELDS)

    for result, reply in zip(asyncio.run(in_a_notebook()), served[:6], strict=True):
        choices = msgspec.to_builtins(result.choices)
        for choice in choices:
            if message := choice.get("message"):
                assert (message.pop("reasoning"), message.pop("tool_calls")) == (None, [])
        assert choices == reply["choices"]
        assert result.usage.total_tokens == reply["usage"]["total_tokens"]
    assert llm.chat([user(TEXTS[0])], **CHAT_FIELDS).text == served[0]["choices"][0]["message"]["content"]


def test_one_prompt_or_many_in_any_form(llm):
    one = llm.generate("Hello there", temperature=0, return_token_ids=True)
    ids = one.choices[0].prompt_token_ids
    assert one.usage.completion_tokens == SETTINGS["max_completion_tokens"]
    assert llm.generate(ids, temperature=0).text == llm.generate(np.array(ids), temperature=0).text == one.text
    assert [result.text for result in llm.generate([ids, "Hello there"], temperature=0)] == [one.text] * 2
    assert llm.generate(prompts=[]) == llm.chat(messages=[]) == []
    with pytest.raises(TypeError, match="not a mapping"):
        llm.generate({"prompt": "Hello there"})


def test_a_tool_call_goes_back_as_it_came(llm):
    tool = {"type": "function", "function": NOTE["function"] | {"parameters": {"properties": {}}}}
    asked = llm.chat([user("Hi")], tools=[tool], tool_choice="required", seed=1)
    message = asked.choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "ok"}
    typed, plain = (
        llm.chat([user("Hi"), turn, result], max_tokens=1, return_token_ids=True).choices[0].prompt_token_ids
        for turn in (message, {"role": "assistant", "tool_calls": [{"function": {"name": "note", "arguments": "{}"}}]})
    )
    assert (call.function.name, json.loads(call.function.arguments), typed) == ("note", {}, plain)


def test_a_refusal_names_its_input_and_leaves_the_model_usable(llm):
    with pytest.raises(ApiError, match="input 2") as refusal:
        llm.generate(["a", "b", "word " * 700, "c"])
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(ApiError, match="did you mean temperature"):
        llm.generate("a", temprature=0)
    assert llm.generate("a", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [(dict(max_model_length=9), "did you mean max_model_len"), (dict(max_model_len=10**6), "the model's context")],
)
def test_a_bad_setting_is_named(tiny_model, settings, words):
    with pytest.raises(StartupError, match=words):
        LLM(tiny_model, **settings)


def test_a_plain_script_opens_no_port_and_leaves_nothing(tiny_model, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import sys, psutil, splitserve.server
assert not {{"fastapi", "starlette", "zmq"}} & set(sys.modules)
llm = splitserve.server.LLM({str(tiny_model)!r}, kv_cache_memory="64MiB")
assert llm.generate("a", max_tokens=2).usage.completion_tokens == 2 and "torch" not in sys.modules
me = psutil.Process()
assert not [socket for process in [me, *me.children(True)] for socket in process.net_connections("inet")]
print(me.children()[0].pid)
""")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert not psutil.pid_exists(int(run.stdout))


def test_batch_gives_the_servers_bits_in_the_sdks_types(finished, served):
    good = [result for result in results(finished[1]) if result["error"] is None][: len(GOOD)]
    assert [result["custom_id"] for result in good] == [f"é{number}" for number in range(len(REQUESTS))]
    for result, (path, body), reply in zip(good, REQUESTS, served, strict=True):
        assert (result["response"]["status_code"], essence(result["response"]["body"])) == (200, essence(reply))
        if body.get("echo"):  # OpenAI too gives an echo's first token no score, though its SDK's type wants one
            for scores in ("token_logprobs", "top_logprobs"):
                assert result["response"]["body"]["choices"][0]["logprobs"][scores].pop(0) is None
        if path in SDK_TYPES:
            SDK_TYPES[path].model_validate(result["response"]["body"])


def test_each_bad_line_gets_its_own_error(finished):
    _, target, run, _ = finished
    bad = results(target)[4 : 4 + len(BAD)]
    for place, (result, (_, name, status, words)) in enumerate(zip(bad, BAD, strict=True), 4):
        error = BatchError.model_validate(result["error"])
        assert (result["custom_id"], result["response"]["status_code"]) == (name, status)
        assert error.code and error.message.startswith(f"Line {2 * place + 1}: ") and words in error.message
    assert run.returncode == 1 and f"{len(BAD)} of the {len(BAD + GOOD + FILLERS)} results" in run.stderr


def test_a_killed_run_goes_on_where_it_stopped(finished):
    _, target, run, kept = finished
    assert target.read_bytes().startswith(kept) and f"has {len(kept.splitlines())} of" in run.stderr
    assert [result["custom_id"] for result in results(target)[len(GOOD) + len(BAD) :]] == FILLERS


def test_no_other_file_is_overwritten_or_added_to(finished, tiny_model, tmp_path, capsys):
    source, target, *_ = finished
    (other := tmp_path / "other.jsonl").write_bytes(b"\n".join([GOOD[0], GOOD[2]]))
    (shorter := tmp_path / "shorter.jsonl").write_bytes(GOOD[0])
    (notes := tmp_path / "notes.txt").write_text("no line break")
    (utf16 := tmp_path / "utf16.jsonl").write_text(GOOD[0].decode(), "utf-16")
    for arguments, words in [
        ((tiny_model, source, target), "results already"),
        ((tiny_model, other, target), "line 2 of"),
        ((tiny_model, shorter, target), "line 2 of"),
        (("another-model", source, target), "line 1 of"),
        ((tiny_model, other, other), "line 1 of"),
        ((tiny_model, other, notes), "line 1 of"),
        ((tiny_model, utf16, notes), "save the file as UTF-8"),
        ((tiny_model, tmp_path / "absent", notes), "absent: No such file"),
    ]:
        before = arguments[2].read_bytes()
        assert main(batch(*arguments)) == 1 and words in capsys.readouterr().err
        assert arguments[2].read_bytes() == before
    with target.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert main(batch(tiny_model, source, target)) == 1 and "another run" in capsys.readouterr().err


@pytest.mark.parametrize(("outages", "status"), [(MAX_OUTAGES, 200), (MAX_OUTAGES + 1, 503)])
def test_a_request_waits_out_a_full_queue_and_a_few_outages(outages, status):
    statuses = iter([429] * 10 + [503] * outages + [200])

    def app(*call):
        return JSONResponse(ApiError(503, "No").for_openai(), next(statuses), {"retry-after": "0"})(*call)

    assert asyncio.run(LocalServer(app, lambda: True, 1).post(CHAT, b"{}")).status == status


def test_a_request_that_kills_workers_fails_alone():
    running = []

    async def app(scope, receive, send):
        running.append(body := (await receive())["body"])
        await asyncio.sleep(0.01)
        status = 503 if b'"poison"' in running else 200
        await asyncio.sleep(0.01)
        running.remove(body)
        await JSONResponse(ApiError(503, "No").for_openai(), status)(scope, receive, send)

    async def post_all():
        server = LocalServer(app, lambda: True, 3)
        return await asyncio.gather(*(server.post(CHAT, body) for body in (b"1", b'"poison"', b"2")))

    assert [answer.status for answer in asyncio.run(post_all())] == [200, 503, 200]


def test_a_call_ends_when_its_worker_cannot_start_again(tiny_model, monkeypatch):
    class Impatient(RouterConfig):
        failover_grace: float = 0.2

    monkeypatch.setattr("splitserve.server.offline.local.RouterConfig", Impatient)
    before = psutil.Process().children()
    with LLM(tiny_model, **SETTINGS) as llm:
        monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, executable=shutil.which("false")))
        (worker,) = set(psutil.Process().children()) - set(before)
        worker.kill()
        with pytest.raises(StartupError, match="failed to start 3 times"):
            llm.generate("Hello")


@pytest.mark.parametrize("width", [1, 5])
def test_results_keep_their_order_and_only_so_many_are_held(width):
    rng, kept, most = random.Random(width), [], WAITING_PER_RUNNING * width + 2

    async def work(number):
        for _ in range(1000 if number % 100 == 0 else rng.randrange(5)):
            await asyncio.sleep(0)
        assert number - len(kept) < most
        return number

    asyncio.run(LocalServer(None, None, width).map(work, range(500), kept.append))
    assert kept == list(range(500))
