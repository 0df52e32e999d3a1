"""Faults of operation and safety, on a router and one worker.

tests/cluster has a route without the key, the unbounded queue (test_http.py) and orphans (test_launch.py).
test_disaggregation.py has the idle processes, and test_gpu.py the faults that need a GPU.
"""

import json
import pickle
import random
import re
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain, cycle, takewhile
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from splitserve.configs.http import HttpConfig
from splitserve.configs.settings import LinkConfig
from splitserve.engine.protocol.messages import MAX_FRAME_BYTES
from splitserve.engine.protocol.request import MAX_LOGPROBS
from splitserve.engine.protocol.sockets import Sockets
from support.checkpoints import TINY
from support.cluster import wait_for
from support.traffic import Answer, ask, random_prompt

SHORT = dict(prompt="Hello", max_tokens=8, seed=1, ignore_eos=True, logprobs=1)
LONG = SHORT | dict(max_tokens=500, stream=True)
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture(autouse=True)
def keeps_serving(alone):
    expected, (worker,) = ask(alone, SHORT), alone.workers()
    yield
    assert ask(alone, SHORT) == expected
    assert [after["id"] for after in alone.workers()] == [worker["id"]]
    assert not any("Traceback" in process.log for process in alone.processes)


def test_scoring_computes_logits_in_slices(alone):
    def kibibytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", (process / "status").read_text())[1])

    process, length = Path(f"/proc/{alone.workers()[0]['pid']}"), TINY["max_position_embeddings"]
    (process / "clear_refs").write_text("5")  # resets the peak
    before = kibibytes("VmRSS")
    body = dict(prompt=[random_prompt(seed, length) for seed in range(2)], max_tokens=0, echo=True)
    answer = ask(alone, body | {"logprobs": MAX_LOGPROBS})
    assert [len(choice.logprobs["top_logprobs"]) for choice in answer.choices.values()] == [length] * 2
    print("peak growth, in MiB:", (kibibytes("VmHWM") - before) >> 10)
    assert (kibibytes("VmHWM") - before) << 10 < length * TINY["vocab_size"] * 4 / 2


def test_no_request_kills_the_engine(alone):
    bad = [
        dict(prompt=[TINY["vocab_size"]]),
        dict(prompt=[-1]),
        dict(prompt=[2**64]),
        dict(logit_bias={TINY["vocab_size"]: 1}),
        dict(stop_token_ids=[TINY["vocab_size"]]),
        dict(temperature=float("nan")),
        dict(top_p=float("inf")),
        dict(n=10**9),
        dict(structured_outputs={"regex": "(unclosed"}),
        dict(structured_outputs={"json": {"type": "no such type"}}),
        dict(structured_outputs={"json": {"$ref": "#/nowhere"}}),
        dict(structured_outputs={"grammar": "start: missing"}),
    ]
    with ThreadPoolExecutor() as threads:
        beside = threads.submit(ask, alone, LONG, answer := Answer())
        wait_for(lambda: answer.arrivals)
        for fields in chain(bad, takewhile(lambda _: not beside.done(), cycle(bad))):
            response = alone.http.post("/v1/completions", content=json.dumps(SHORT | fields))
            assert response.status_code == 400 and response.json()["error"]["message"], fields
        assert beside.result() == ask(alone, LONG)


@pytest.fixture(params=["router", "KV"])
def address(request, alone):
    return alone.router_address if request.param == "router" else alone.workers()[0]["kv_address"]


def test_a_socket_hangs_up_on_random_bytes(address):
    with socket.create_connection(("127.0.0.1", urlsplit(address).port), 10) as link, suppress(ConnectionError):
        link.sendall(random.Random(0).randbytes(1 << 16))
        while link.recv(1 << 16):  # times out if the connection stays
            pass


def test_a_socket_refuses_a_wrong_key(address):
    with closing(Sockets(LinkConfig(cluster_key="the key of another cluster"))) as sockets:
        link = sockets.dial(address)
        link.disconnect(address)
        monitor = link.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        link.connect(address)
        assert next_event(monitor) == zmq.EVENT_DISCONNECTED


def test_a_socket_unpickles_nothing_and_refuses_an_oversized_frame(alone, address, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    def complaints():
        return sum(process.log.count("malformed message") for process in alone.processes)

    with closing(Sockets(LinkConfig(cluster_key=alone.key))) as sockets:
        link, before = sockets.dial(address), complaints()
        monitor = link.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        link.send(pickle.dumps(Trap()))
        wait_for(lambda: complaints() == before + 1)
        link.send(bytes(MAX_FRAME_BYTES + 1))
        assert next_event(monitor) == zmq.EVENT_DISCONNECTED
    assert complaints() == before + 1 and not (tmp_path / "unpickled").exists()


def next_event(monitor):
    assert monitor.poll(30_000)
    return recv_monitor_message(monitor)["event"]


def test_clients_cannot_make_the_server_fetch_an_image(alone):
    with socket.create_server(("127.0.0.1", 0)) as host:
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{host.getsockname()[1]}/cat.png"}}
        response = alone.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": [image]}]})
        assert response.status_code == 400 and "image_url" in response.text
        assert not select.select([host], [], [], 0.2)[0]


@pytest.mark.parametrize("nested", [False, True], ids=["as a field", "among the template's arguments"])
def test_clients_cannot_bring_a_chat_template(alone, nested):
    template = {"chat_template": "{{ 7 * 7 }}"}
    fields = {"chat_template_kwargs": template} if nested else template
    response = alone.http.post("/v1/chat/completions", json=CHAT | fields)
    assert response.status_code == 400 and "chat_template" in response.text


def test_two_live_requests_with_one_id_are_independent(alone):
    staying, leaving = (LONG | dict(seed=seed, request_id="twin") for seed in (1, 2))
    (worker,) = alone.role("mixed")
    with ThreadPoolExecutor() as threads:
        worker.freeze()  # until both are live
        try:
            stayed = threads.submit(ask, alone, staying, request_id="twin")
            left = threads.submit(ask, alone, leaving, leave_after=3, request_id="twin")
            wait_for(lambda: alone.metric("splitserve_active_requests") == 2)
        finally:
            worker.thaw()
    assert stayed.result() == ask(alone, staying)
    begun = left.result().choices[0].tokens
    assert begun == ask(alone, leaving | {"max_tokens": len(begun)}).choices[0].tokens


@pytest.mark.parametrize(
    ("path", "opening", "unit", "ending"),
    [
        ("/v1/completions", '{"prompt": "', "word ", '"}'),
        ("/v1/completions", '{"prompt": [', "1,", "1]}"),
        ("/v1/chat/completions", '{"messages": [{"role": "user", "content": "', "<|im_end|>", '"}]}'),
        ("/v1/chat/completions", '{"messages": [{"role": "user", "content": "', '[\\"', '"}]}'),
        ("/tokenize", '{"prompt": "', "a b ", '"}'),
    ],
    ids=["text", "token ids", "control tokens", "brackets and quotes", "counting"],
)
def test_health_checks_do_not_freeze_under_the_largest_body(alone, path, opening, unit, ending):
    room = HttpConfig().max_body_size - len(opening + ending)
    body, waits = (opening + unit * (room // len(unit)) + ending).encode(), []
    with ThreadPoolExecutor() as threads:
        refusal = threads.submit(alone.http.post, path, content=body)
        while not waits or not refusal.done():
            waits.append(alone.http.get("/health").raise_for_status().elapsed.total_seconds())
            time.sleep(0.005)
    assert refusal.result().json()["error"]["code"] == "context_length_exceeded"
    print(f"slowest /health: {max(waits):.3f} s")
    assert max(waits) < 1.5  # 0.2 s is the aim, on a machine that has nothing else to do


def test_a_server_whose_only_worker_is_frozen_is_not_healthy(alone):
    (worker,) = alone.role("mixed")
    worker.freeze()
    try:
        wait_for(lambda: alone.http.get("/health").status_code == 503)
        assert alone.http.post("/v1/completions", json=SHORT).status_code == 503
    finally:
        worker.thaw()
    wait_for(lambda: alone.http.get("/health").status_code == 200)
