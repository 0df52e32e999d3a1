"""The operational side of HTTP, on a real router process with fake workers."""

import asyncio
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import httpx
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.responses import PlainTextResponse

from splitserve.configs.http import HttpConfig
from splitserve.server.middleware.access import Access
from splitserve.server.middleware.journal import Journal
from support.checkpoints import SMALL_MODEL
from support.cluster import Cluster, wait_for
from support.fake_worker import FakeWorker

HELLO = {"model": SMALL_MODEL, "prompt": "Hello", "max_tokens": 4}
KEYS = ["--api-key", "alice", "--api-key", "bob", "--admin-key", "root"]


@contextmanager
def served(*flags):
    cluster = Cluster(SMALL_MODEL, 0, 0, flags=flags)
    with cluster, FakeWorker(cluster.router_address, cluster.checkpoint) as cluster.worker:
        assert cluster.worker.joined.wait(10)
        yield cluster


@pytest.fixture(scope="module")
def plain():
    with served("--max-queued-requests=2", "--max-body-size=1MiB", "--max-total-body-size=1.5MiB") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def keyed():
    with served(*KEYS, "--allowed-origins", "https://chat.example") as cluster:
        yield cluster


def call(cluster, method, path, key=None, headers=None, **options):
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
    return httpx.request(method, cluster.url + path, headers=headers, verify=False, trust_env=False, **options)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_every_route_but_the_probes_needs_a_key(keyed):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    assert {"/v1/chat/completions", "/metrics", "/workers/{worker_id}/drain"} <= set(paths)
    routes = [(method, re.sub("{.*?}", "x", path)) for path, methods in paths.items() for method in methods]
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/nowhere"), ("get", "/health/../workers")]:
        for key in (None, "mallory"):
            assert call(keyed, method, path, key).status_code == (200 if path in ("/health", "/live") else 401), path
    assert call(keyed, "POST", "/v1/messages").json()["type"] == "error"


def test_no_body_is_read_without_a_key(keyed):
    for path in ("/health", "/"):
        assert refusal(call(keyed, "POST", path, content=b"[" * 100)) == (401, "invalid_api_key")


def test_each_key_is_its_own_tenant_in_either_header(keyed):
    for headers in ({"Authorization": "bearer alice"}, {"x-api-key": "alice"}, {"x-api-key": "bob"}):
        assert call(keyed, "POST", "/v1/completions", headers=headers, json=HELLO).status_code == 200
    alice, again, bob = (submit.request.cache_scope for submit in keyed.worker.submits[-3:])
    assert alice == again != bob


def test_an_admin_key_is_needed_even_on_loopback(keyed):
    path, body = f"/workers/{keyed.worker.id}/role", {"role": "mixed"}
    assert refusal(call(keyed, "POST", path, "alice", json=body)) == (403, "admin_only")
    assert call(keyed, "POST", path, "root", {"X-Forwarded-For": "192.0.2.1"}, json=body).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://rebound.example", "Host": "rebound.example"},
        {"Host": "rebound.example"},
        {"X-Forwarded-For": "127.0.0.1"},
    ],
)
def test_pages_and_proxies_cannot_use_the_loopback_admin_routes(plain, headers):
    assert call(plain, "POST", f"/workers/{plain.worker.id}/drain", headers=headers).status_code == 403
    assert not plain.worker.draining


@pytest.mark.parametrize(
    ("keys", "host", "status"),
    [([], "rebound.example", 403), ([], "192.0.2.1:8000", 200), ([], "[::1]", 200), (["alice"], "server.example", 200)],
)
def test_on_every_interface_a_page_under_a_name_needs_a_key(keys, host, status):
    app = Journal(Access(PlainTextResponse("in"), HttpConfig(host="0.0.0.0", api_key=keys)), Mock())
    headers = {"Origin": f"http://{host}", "Host": host, "x-api-key": "alice"}
    request = httpx.Request("POST", "http://server/v1/completions", headers=headers)
    assert asyncio.run(httpx.ASGITransport(app).handle_async_request(request)).status_code == status


def test_cors_is_closed_until_an_origin_is_named(plain, keyed):
    page = {"Origin": "https://chat.example"}
    preflight = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert "access-control-allow-origin" not in call(plain, "OPTIONS", "/v1/completions", headers=preflight).headers
    assert refusal(call(plain, "POST", "/v1/completions", headers=page, json=HELLO)) == (403, "origin_not_allowed")
    assert call(plain, "POST", "/v1/completions", headers={"Origin": plain.url}, json=HELLO).status_code == 200
    for response in (
        call(keyed, "OPTIONS", "/v1/completions", headers=preflight),
        call(keyed, "POST", "/v1/completions", "bob", page, json=HELLO),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, page["Origin"])


def test_drain_and_role(plain):
    path = f"/workers/{plain.worker.id}"
    assert plain.http.post(f"{path}/drain").json()["draining"]
    assert (plain.http.get("/health").status_code, plain.http.get("/live").status_code) == (503, 200)
    assert plain.http.post("/v1/completions", json=HELLO).status_code == 503
    assert plain.http.post(f"{path}/role", json={"role": "boss"}).status_code == 400
    assert refusal(plain.http.post("/workers/nobody/drain")) == (404, "worker_not_found")
    assert plain.http.post(f"{path}/role", json={"role": "decode"}).json()["role"] == "decode"
    assert plain.http.get("/health").status_code == 200


def test_a_full_queue_answers_429(plain):
    plain.worker.hold_at = 0
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(plain.complete, "Hello", n=2, max_tokens=2)
        wait_for(lambda: plain.metric("splitserve_queued_requests") == 2)
        response = plain.http.post("/v1/completions", json=HELLO)
        plain.worker.hold_at = None
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert queued.result()["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: b" " * (10 << 20), (413, "body_too_large")),
        (lambda: iter([b" " * (1 << 19)] * 20), (413, "body_too_large")),
        (lambda: b"[" * 640 + b"]" * 640, (400, "body_too_deep")),
        (lambda: b"[" + b"[]," * 300_000 + b"0]", (400, "body_too_complex")),
        (
            lambda: b'{"prompt": "%s", "model": "%s"}' % (b"a " * 9000, SMALL_MODEL.encode()),
            (400, "context_length_exceeded"),
        ),
    ],
)
def test_refused_bodies_are_counted_by_code(plain, content, expected):
    before = plain.metric("splitserve_refusals_total", code=expected[1])
    assert refusal(plain.http.post("/v1/completions", content=content())) == expected
    assert plain.metric("splitserve_refusals_total", code=expected[1]) == before + 1


def test_open_bodies_share_one_budget_and_give_it_back(plain):
    body, address = b" " * 900_000, ("127.0.0.1", plain.port)
    with socket.create_connection(address, 10) as first, socket.create_connection(address, 10) as second:
        for upload in (first, second):
            upload.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n" + body)
        answered, _, _ = select.select([first, second], [], [], 10)  # whichever crosses the limit
        assert answered and answered[0].recv(12) == b"HTTP/1.1 429"
    wait_for(lambda: plain.http.post("/nowhere", content=body).status_code == 404)


def test_the_head_of_a_request_is_bounded(plain):
    for _ in range(3):  # on one connection, so the allowance must renew
        assert plain.http.get("/health", headers={"Cookie": "a" * 60_000}).status_code == 200
    with socket.create_connection(("127.0.0.1", plain.port), 5) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(64 << 10, b"a"))
        assert b"larger than the limit" in client.recv(1000)


def test_one_id_names_a_request_everywhere_and_its_text_is_logged_nowhere(plain):
    body = HELLO | {"prompt": "a private matter"}
    made = plain.http.post("/v1/completions?note=private", json=body, headers={"X-Request-Id": "a b\tc"})
    kept = plain.http.post("/v1/completions", json=body, headers={"X-Request-Id": "trace-7"})
    assert re.fullmatch("[0-9a-f]{24}", made.headers["x-request-id"]) and kept.headers["x-request-id"] == "trace-7"
    assert "trace-7" in plain.worker.submits[-1].request.id
    plain.http.get("/one%0Aforged line")
    wait_for(lambda: "one\\nforged" in plain.router.log)
    assert made.headers["x-request-id"] in plain.router.log and "private" not in plain.router.log


def test_metrics_cover_the_workers(plain):
    plain.complete("Hello", max_tokens=3)
    assert plain.metric("splitserve_worker_blocks", worker=plain.worker.id) == 4096
    for name in ("time_to_first_token", "inter_token", "queue", "transfer"):
        assert plain.metric(f"splitserve_{name}_seconds_count") > 0


def test_the_router_never_loads_torch(plain):
    plain.http.post(
        "/v1/chat/completions",
        json={"model": SMALL_MODEL, "messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    ).raise_for_status()
    assert not [mapped for mapped in psutil.Process(plain.router.pid).memory_maps() if "libtorch" in mapped.path]


@pytest.mark.parametrize(
    ("number", "patience", "finishes"),
    [(signal.SIGTERM, 60, True), (signal.SIGTERM, 0.3, False), (signal.SIGINT, 60, False)],
)
def test_sigterm_lets_streams_finish_and_ctrl_c_does_not(number, patience, finishes):
    with served("--drain-timeout", patience) as cluster:
        cluster.worker.hold_at = 2
        events = cluster.stream("Hello", max_tokens=9)
        next(events)
        cluster.router.send(number)
        if finishes:
            wait_for(lambda: not cluster.listening)
            cluster.worker.hold_at = None
            assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
        else:
            assert "shutting down" in list(events)[-1]["error"]["message"]
        assert cluster.router.wait() == 0 and "Traceback" not in cluster.router.log


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl to make a certificate")
def test_tls(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with served("--ssl-certfile", certificate, "--ssl-keyfile", key) as cluster:
        trust = ssl.create_default_context(cafile=certificate)
        assert httpx.post(f"{cluster.url}/v1/completions", json=HELLO, verify=trust, trust_env=False).status_code == 200


def test_spans_reach_a_collector_under_the_clients_trace():
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for group in export.resource_spans for scope in group.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        with served("--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces") as cluster:
            cluster.worker.step_seconds = 0.01
            headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            cluster.http.post("/v1/completions", json=HELLO, headers=headers).raise_for_status()
            cluster.router.terminate()
        collector.shutdown()
    ours = {span.name: span for span in spans if span.trace_id.hex() == "ab" * 16}
    assert {ours[name].parent_span_id for name in ("queue", "transfer", "prefill", "decode")} == {
        ours["request"].span_id
    }
    assert "Hello" not in str(spans)
