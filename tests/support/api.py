"""Ways for tests to use the API: through its processor with no server, and through each endpoint alike."""

import json
from dataclasses import dataclass
from typing import Literal

import pydantic

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.limits import ServingLimitsConfig
from splitserve.configs.settings import ModelConfig
from splitserve.server.api.bodies import decode
from splitserve.server.api.chat import ChatBody
from splitserve.server.api.completions import CompletionBody
from splitserve.server.output.choice import ChoiceReader
from splitserve.server.output.deltas import Delta, joined
from splitserve.server.processing.processor import DataProcessor

CHAT, COMPLETIONS, RESPONSES, MESSAGES = ENDPOINTS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    zone: Literal["north", "south"]


class Forecast(pydantic.BaseModel):
    """Its schema has `$defs`, `$ref` and `anyOf`, and every value that matches it is short."""

    place: Place
    days: int | None = pydantic.Field(ge=1, le=9)
    metric: bool


def function(name, parameters=None, **extra):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **extra}}


FORECAST = function("forecast", Forecast.model_json_schema(), description="The weather to come")
NOTE = function("note", {"type": "object", "properties": {"text": {"type": "string", "maxLength": 30}}})


def user(text):
    return {"role": "user", "content": text}


def events(text):
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: {")]


class Offline:
    def __init__(self, model, **limits):
        self.checkpoint = Checkpoint.open(ModelConfig(model=str(model)))
        self.processor = DataProcessor(self.checkpoint, ServingLimitsConfig(**limits))
        self.encode, self.decode = self.processor.vocabulary.encode, self.processor.vocabulary.decode

    def job(self, context=None, **fields):
        body = decode(json.dumps(fields).encode(), CompletionBody if "prompt" in fields else ChatBody)
        return self.processor.prepare(body.task(), context or self.checkpoint.max_model_len)

    def request(self, **fields):
        return self.job(**fields).requests[0]

    def read(self, job, tokens, ending="stop", step=1):
        """The whole choice that `tokens` make, when they arrive `step` at a time."""
        reader = ChoiceReader(self.processor, job.task.inputs[0], job.task.options, job.requests[0])
        whole = Delta(0, [], [])
        for start in range(0, len(tokens), step):
            delta = Delta(0, [], tokens[start : start + step], ending=ending if start + step >= len(tokens) else None)
            reader.read(delta)
            whole.extend(delta)
            if delta.ending:
                break
        whole.pieces = joined(whole.pieces)
        return whole


@dataclass
class Answer:
    """A reply from any endpoint, in the same terms."""

    text: str
    thought: str
    cut: bool
    prompt_tokens: int
    completion_tokens: int
    truncated_tokens: int


def body_for(path, text, **fields):
    prompt = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}.get(path, {"messages": [user(text)]})
    if path == RESPONSES and "max_tokens" in fields:
        fields["max_output_tokens"] = fields.pop("max_tokens")
    return prompt | fields


def answer_of(path, reply):
    usage = reply["usage"]
    truncated = usage.get("truncated_tokens", 0)
    if path in (CHAT, COMPLETIONS):
        choice = reply["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        counts = usage["prompt_tokens"], usage["completion_tokens"], truncated
        return Answer(message["content"], message.get("reasoning", ""), choice["finish_reason"] == "length", *counts)
    parts = reply["content"] if path == MESSAGES else [part for item in reply["output"] for part in item["content"]]
    text = "".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))
    thought = "".join(p.get("thinking") or p["text"] for p in parts if p["type"] in ("thinking", "reasoning_text"))
    cut = reply.get("stop_reason") == "max_tokens" or reply.get("status") == "incomplete"
    prompt_tokens = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    return Answer(text, thought, cut, prompt_tokens, usage["output_tokens"], truncated)
