"""Seeded requests of every kind, and their answers in a form that is equal only if every bit is."""

import json
import random
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection

WORDS = ["time", "river", "seven", "glass", "under", "quiet", "north", "paper", "한국어", "🙂", "engine", "of", "the"]


def random_prompt(seed, length=100):
    return random.Random(seed).choices(range(100, 40000), k=length)


def schema_format(name="name"):
    properties = {name: {"type": "string", "maxLength": 40}, "tags": {"type": "array", "items": {"enum": WORDS}}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema}}


def mixed_request(seed, longest_reply=200):
    """A body for /v1/completions or, if it has messages, for chat. Many share a prefix; all fit 1,024 tokens."""
    rng = random.Random(seed)
    body = dict(seed=rng.getrandbits(32), stream=rng.random() < 0.75, temperature=rng.choice([0, 0.7, 1.2]))
    body["max_tokens"] = rng.choice([1, 2, *(rng.randint(3, longest_reply) for _ in range(10))])
    if chat := rng.random() < 0.3:
        system = " ".join(random.Random(rng.randrange(4)).choices(WORDS, k=60))
        user = " ".join(rng.choices(WORDS, k=rng.randint(1, 80)))
        body["messages"] = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    else:
        shared = random_prompt(rng.randrange(6), rng.choice([0, 16, 100, 250]))
        body["prompt"] = shared + random_prompt(rng.random(), rng.randint(1, 250))
    extras = [
        (0.6, dict(logprobs=True, top_logprobs=2) if chat else dict(logprobs=2)),
        (0.05, {} if chat else dict(echo=True, logprobs=1)),
        (0.15, dict(n=rng.randint(2, 4))),
        (0.3, dict(frequency_penalty=0.5, presence_penalty=0.3, repetition_penalty=1.2)),
        (0.3, dict(top_p=0.9, top_k=50, min_p=0.01)),
        (0.1, dict(stop=["ing ", "tion"])),
        (0.1, dict(priority=rng.randint(-1, 1), cache_salt=str(rng.randrange(3)))),
        (0.15, dict(response_format=schema_format(f"field{rng.randrange(1000)}"))),
    ]
    for share, fields in extras:
        if rng.random() < share:
            body |= fields
    return body


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    text: str = ""
    logprobs: dict = field(default_factory=dict)
    finish: str | None = None

    def add(self, part):
        self.tokens += part["token_ids"]
        self.text += part.get("text") or (part.get("delta") or part.get("message") or {}).get("content") or ""
        for name, values in (part["logprobs"] or {}).items():
            self.logprobs.setdefault(name, []).extend(values)
        self.finish = part["finish_reason"]


@dataclass
class Answer:
    choices: dict = field(default_factory=dict)  # by index
    usage: dict | None = field(default=None, compare=False)  # what was cached may differ
    arrivals: list = field(default_factory=list, compare=False, repr=False)  # when each event came, and its choice

    def add(self, event):
        assert "error" not in event, event
        self.usage = event.get("usage")
        for part in event["choices"]:
            self.choices.setdefault(part["index"], Choice()).add(part)
            self.arrivals.append((time.monotonic(), part["index"]))


def ask(cluster, body, answer=None, leave_after=None, request_id="test"):
    """Fills `answer` as the reply comes, and returns it. A stream hangs up after `leave_after` events."""
    answer, path = answer or Answer(), "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body, headers = body | {"return_token_ids": True}, {"X-Request-Id": request_id}
    with cluster.http.stream("POST", path, json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        if not body.get("stream"):
            answer.add(json.loads(response.read()))
            return answer
        for line in response.iter_lines():
            if line.startswith("data: {"):
                answer.add(json.loads(line.removeprefix("data: ")))
            if len(answer.arrivals) == leave_after:
                return answer
    assert answer.choices and all(choice.finish for choice in answer.choices.values()), "the stream broke off"
    return answer


def open_request(cluster, body):
    """Sends a completion request and reads nothing. Leaving the `with` block hangs up."""
    connection = HTTPConnection("127.0.0.1", cluster.port)
    connection.request("POST", "/v1/completions", json.dumps(body).encode())
    return closing(connection)
