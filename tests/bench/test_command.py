import json
import socket
import sys
from itertools import groupby

import pytest

from splitserve.server.bench.command import main


def bench(*arguments):
    return main(["--runs", "1", "--pause", "0", "--seed", "1", *map(str, arguments)])


def messages(requests):
    return sorted(json.dumps(body["messages"]) for body in requests)


@pytest.mark.parametrize(
    ("workload", "requests", "tokens_in", "tokens_out"),
    [
        ("chat", 16, 250, 128),
        ("single", 1, 60, 128),
        ("prefill", 1, 2000, 2),
        ("crowd", 64, 250, 128),
        ("long", 1, 8000, 2),
    ],
)
def test_workloads_have_their_stated_sizes(mock, tmp_path, workload, requests, tokens_in, tokens_out):
    assert bench(mock.url, "-w", workload, "--json", tmp_path / "runs.json") == 0
    assert [body["max_tokens"] for body in mock.measured] == [tokens_out] * requests
    mean = sum(map(mock.prompt_tokens, mock.measured)) / requests
    assert mean == pytest.approx(tokens_in, rel=0.06, abs=6)
    [run] = json.loads((tmp_path / "runs.json").read_text())
    assert run["metrics"]["input_tokens"] == pytest.approx(mean)


def test_requests_follow_the_method(mock):
    assert bench(mock.url + "/v1/", "-w", "single,edit", "--api-key", "secret") == 0
    single, edit = mock.measured
    del single["messages"], single["streams_open"]
    assert single == {
        "model": "mock",
        "max_tokens": 128,
        "temperature": 0.8,
        "top_p": 0.95,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (edit["temperature"], edit["max_tokens"]) == (0, 400)
    assert mock.keys == {"Bearer secret"}


def test_agents_share_a_system_prompt_and_carry_their_history(mock):
    assert bench(mock.url, "-w", "agents", "--model", "other") == 0
    firsts, seconds = ([body for body in mock.measured if len(body["messages"]) == count] for count in (2, 4))
    assert len(firsts) == len(seconds) == len(set(messages(firsts))) == 8
    assert len({body["messages"][0]["content"] for body in mock.measured}) == 1
    assert mock.prompt_tokens(firsts[0]) == pytest.approx(1560, rel=0.06)
    assert messages(firsts) == sorted(json.dumps(body["messages"][:2]) for body in seconds)
    assert {body["messages"][2]["content"] for body in seconds} == {"é\u2028b " * 24}
    assert {body["model"] for body in mock.requests} == {"other"}


def test_servers_take_turns_on_equal_text_that_is_never_sent_twice(mocks):
    first, second = mocks
    arguments = [f"a={first.url}", f"b={second.url}", "-w", "chat", "--users", "3", "--pause", "0"]
    assert main(arguments) == 0
    turns = [(server, len(list(requests))) for server, requests in groupby(first.log)]
    assert turns == [(first, 6), (second, 6)] + [(first, 3), (second, 3)] * 3
    assert messages(first.requests) == messages(second.requests)
    assert main(arguments) == 0
    assert len({body["messages"][0]["content"] for body in first.requests}) == len(first.requests) == 30


def test_a_seed_repeats_the_text(mocks):
    assert [bench(server.url, "-w", "single") for server in mocks] == [0, 0]
    assert messages(mocks[0].requests) == messages(mocks[1].requests)


def test_long_prompts_arrive_while_all_the_streams_run(mock, tmp_path):
    assert bench(mock.url, "-w", "interference", "--json", tmp_path / "runs.json") == 0
    assert [(body["max_tokens"], body["streams_open"]) for body in mock.measured[4:]] == [(2, 4)] * 3
    metrics = json.loads((tmp_path / "runs.json").read_text())[0]["metrics"]
    assert metrics["input_tokens"] == pytest.approx(2000, rel=0.06)
    assert metrics["output_rate"] is None


def test_streams_that_end_too_soon_fail_the_run(mock, capsys):
    assert bench(mock.url, "-w", "interference", "--output-tokens", 4) == 1
    assert "raise --output-tokens" in capsys.readouterr().out


def test_a_trace_is_replayed(mock, tmp_path):
    shared = {"input_tokens": 50, "output_tokens": 5, "prefix_tokens": 300}
    lines = [shared, shared, shared | {"prefix": "other"}, {"at": 0.05, "prompt": "Hello", "output_tokens": 7}]
    (tmp_path / "t.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    assert bench(mock.url, "--trace", tmp_path / "t.jsonl", "--json", tmp_path / "runs.json") == 0
    *prefixed, literal = sorted(mock.measured, key=lambda body: body["max_tokens"])
    assert literal["messages"][1]["content"] == "Hello"
    assert [mock.prompt_tokens(body) for body in prefixed] == pytest.approx([350] * 3, rel=0.1)
    assert len({body["messages"][0]["content"] for body in prefixed}) == 2
    assert bench("--load", tmp_path / "runs.json") == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("short", "asked for 128 tokens with ignore_eos and got 127"),
        ("refuse", "answered 429"),
        ("cut", "hung up early"),
        ("error", "worker lost"),
        ("garbage", "DecodeError"),
        ("not http", "not an HTTP response"),
        ("no usage", "without usage"),
        ("silence", "silent for 1 s"),
    ],
)
def test_one_bad_reply_leaves_its_server_without_figures(mocks, capsys, fault, message):
    good, bad = mocks
    bad.fault = lambda body: fault if len(bad.measured) == 2 else None
    timeout = 1 if fault == "silence" else 60
    assert bench(f"good={good.url}", f"bad={bad.url}", "-w", "single", "--runs", 3, "--timeout", timeout) == 1
    report = capsys.readouterr().out
    assert message in report and "\x1b" not in report
    assert next(line for line in report.splitlines() if "Output tok/s" in line).split()[-1] == "failed"
    assert len(good.measured) == len(bad.measured) == 3


def test_a_body_may_end_by_closing_the_connection(mock):
    mock.fault = lambda body: "unframed"
    assert bench(mock.url, "-w", "single") == 0


def test_saved_runs_are_merged_and_drawn(mocks, tmp_path, capsys):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for server, file, rates in zip(mocks, files, [(300, 100, 200), (80, 900, 70)], strict=True):
        assert bench(f"{file.stem}={server.url}", "-w", "single", "--runs", 3, "--json", file) == 0
        runs = json.loads(file.read_text())
        for run, rate in zip(runs, rates, strict=True):
            run["metrics"] |= {"output_rate": rate, "gap_p99_ms": 8000 / rate}
        file.write_text(json.dumps(runs))
    capsys.readouterr()
    assert bench("--load", *files, files[0], "--plot", tmp_path / "plot.svg") == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "Output tok/s 200 80 (2.5x) in each run 300, 100, 200 80, 900, 70" in report
    assert "Gap p99, ms 40 100 (2.5x)" in report
    assert "Output tok/s (higher is better)" in (tmp_path / "plot.svg").read_text()
    assert bench("--load", *files, "--ratios-for", "b") == 0
    assert "Output tok/s 200 (0.4x) 80" in " ".join(capsys.readouterr().out.split())


def test_runs_of_different_sizes_are_not_compared(mocks, tmp_path, capsys):
    assert bench(mocks[0].url, "-w", "single", "--json", tmp_path / "a.json") == 0
    assert bench(mocks[1].url, "-w", "single", "--users", 2, "--load", tmp_path / "a.json") == 0
    assert "x)" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give a server's URL"),
        ("nonsense", "is not http://HOST:PORT"),
        ("a={url} b={url}/v1", "given twice"),
        ("a={url} a={url}/other", "two servers are called a"),
        ("{url}?key=1", "use --api-key"),
        ("{url}/elsewhere", "answered 404"),
        ("{url} -w chat,nope", "no workload is called 'nope'"),
        ("{url} -w chat --users 0", "users"),
        ("{url} -w chat --rate nan", "rate"),
        ("{url} -w interference --rate 2", "rate"),
        ("{url} --runs 0", "--runs"),
        ("{url} --api-key é", "--api-key"),
        ("{url} --ratios-for nobody", "--ratios-for"),
        ("{url} --json {folder}/missing/a.json", "cannot write"),
        ("{url} --plot {folder}/a.txt", ".png"),
        ("{url} --plot {folder}/a.png", "needs matplotlib"),
        ("{url} --trace {folder}/missing", "No such file"),
        ("{url} --trace {folder}/trace", "line 2: give either input_tokens or prompt"),
        ("{url} --trace {folder}/trace --users 2", "a trace states its own"),
        ("--load {folder}/trace", "was not written by --json"),
        ("--load {folder}/trace -w chat", "need a server's URL"),
    ],
)
def test_bad_input_gets_one_line_before_any_load(mock, tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "trace").write_text('{"input_tokens": 9, "output_tokens": 9}\n{"output_tokens": 9}')
    assert bench(*arguments.format(url=mock.url, folder=tmp_path).split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not mock.requests


def test_a_server_that_is_down_is_named(capsys):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert bench(url) == 2
    assert f"{url}/v1/models failed: ConnectError" in capsys.readouterr().err
