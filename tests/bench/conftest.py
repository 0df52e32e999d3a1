import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class MockServer(ThreadingHTTPServer):
    """Speaks streamed chat completions. A token is four characters, and each message adds five."""

    request_queue_size = 128

    def __init__(self, log):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log = log
        self.requests = []
        self.keys = set()
        self.open_streams = set()
        self.fault = lambda body: None

    @staticmethod
    def prompt_tokens(body):
        return sum(5 + len(message["content"]) // 4 for message in body["messages"])

    @property
    def measured(self):
        """The requests after the two probes and the four of the warm-up."""
        return self.requests[6:]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body):
        payload = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def do_GET(self):
        self.answer(*((200, {"data": [{"id": "mock"}]}) if self.path == "/v1/models" else (404, {})))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body["streams_open"] = len(server.open_streams)
        server.requests.append(body)
        server.log.append(server)
        server.keys.add(self.headers["Authorization"])
        fault = server.fault(body)
        if fault == "refuse":
            return self.answer(429, {"error": {"message": "[/queue] is \x1b[2Jfull"}})
        if fault == "silence":
            return self.rfile.read()
        if fault == "not http":
            return self.wfile.write(b"SSH-2.0\r\n")
        self.send_response(200)
        if fault != "unframed":
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with suppress(ConnectionError):
            for event in self.events(body, fault):
                data = f": keep-alive\n\ndata: {event}\r\n\r\n".encode()
                for half in data[:20], data[20:]:
                    self.wfile.write(half if fault == "unframed" else b"%x\r\n%s\r\n" % (len(half), half))
            if fault not in ("cut", "unframed"):
                self.wfile.write(b"0\r\n\r\n")
        server.open_streams.discard(self)

    def events(self, body, fault):
        def chunk(finish_reason=None, **delta):
            return json.dumps({"choices": [{"delta": delta, "finish_reason": finish_reason}]}, ensure_ascii=False)

        tokens = body["max_tokens"] - (fault == "short")
        yield chunk(role="assistant", content="")
        if tokens > 1000:
            self.server.open_streams.add(self)
        for _ in range(0, tokens, 2):
            yield chunk(content="é\u2028b ")
            time.sleep(0.01 * (tokens > 1000))
        if fault == "cut":
            return
        if fault in ("error", "garbage"):
            yield json.dumps({"error": {"message": "worker lost"}}) if fault == "error" else "{"
        yield chunk("length")
        if fault != "no usage":
            usage = {"prompt_tokens": self.server.prompt_tokens(body), "completion_tokens": tokens}
            yield json.dumps({"choices": [], "usage": usage})
        yield "[DONE]"


@pytest.fixture
def mocks():
    """Two servers, with one log of which of them got each request."""
    log = []
    servers = [MockServer(log), MockServer(log)]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def mock(mocks):
    return mocks[0]
