"""Images through real processes and the real SDKs, and from a web server on this host."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest
import torch

from splitserve.server.errors import ApiError
from splitserve.server.processing import image_urls
from splitserve.server.processing.task import ImagePart
from support.api import CHAT
from support.cluster import Cluster
from support.pictures import SMOLVLM, asking, data_url, saved, sign, their_inputs, their_processor

SIGN = saved(sign("OPEN", "red"))
QUESTION = "What does the sign say?"


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append(self.path)
        page, _, target = self.path.partition("?")
        self.send_response({"/moved": 302, "/loop": 302, "/missing": 404}.get(page, 200))
        self.send_header("Location", target or self.path)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if page == "/sign":
                self.wfile.write(SIGN)
            while page in ("/endless", "/slow"):
                self.wfile.write(bytes(1 << 20 if page == "/endless" else 1))
                time.sleep(0.02 if page == "/slow" else 0)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        server.visits, server.domain = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with web_server() as listed, web_server() as unlisted:
        yield listed, unlisted


@pytest.fixture(scope="module")
def cluster(hosts):
    with Cluster(SMOLVLM, flags=["--allowed-media-domains", hosts[0].domain]) as cluster:
        yield cluster


def read(url, *domains):
    return image_urls.ImageUrls(domains).read([ImagePart(url, False, "image_url", "messages")])


def test_only_listed_hosts_are_asked(hosts):
    listed, unlisted = (host.domain for host in hosts)
    assert read(f"http://{listed}/sign", listed) == read(f"http://{listed}/moved?/sign", listed) == [SIGN]
    for url, domains in [
        (f"http://{unlisted}/sign", []),
        (f"http://{unlisted}/sign", [listed, "127.0.0.1"]),
        (f"http://{listed}@{unlisted}/sign", [listed]),
        (f"http://{listed}/moved?http://{unlisted}/sign", [listed]),
    ]:
        with pytest.raises(ApiError, match="allowed-media-domains"):
            read(url, *domains)
    assert hosts[1].visits == []


@pytest.mark.parametrize(
    ("page", "reason"), [("missing", "404"), ("loop", "redirects"), ("endless", "bytes"), ("slow", "ran out")]
)
def test_a_fetch_is_bounded(hosts, monkeypatch, page, reason):
    monkeypatch.setattr(image_urls, "FETCH_SECONDS", 0.3 if page == "slow" else 30)
    with pytest.raises(ApiError, match=reason):
        read(f"http://{hosts[0].domain}/{page}", hosts[0].domain)


def tiles(cluster):
    cluster.wait_clean()
    return {worker["role"]: worker["tiles_encoded"] for worker in cluster.workers()}


def test_every_api_reads_the_sign_and_it_is_encoded_once(cluster, hosts):
    client, before = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none"), tiles(cluster)
    chat = client.chat.completions.create(model=SMOLVLM, messages=[asking(SIGN, QUESTION)], temperature=0)
    answer, length = chat.choices[0].message.content, chat.usage.prompt_tokens
    assert "open" in answer.lower()

    claude = anthropic.Anthropic(base_url=cluster.url, api_key="none").messages
    inline = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(SIGN).decode()}
    link = f"http://{hosts[0].domain}/sign"
    for url, source in [(data_url(SIGN), inline), (link, {"type": "url", "url": link})]:
        parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
        response = client.responses.create(model=SMOLVLM, input=[{"role": "user", "content": parts}], temperature=0)
        assert (response.output_text, response.usage.input_tokens) == (answer, length)
        turn = {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]}
        message = claude.create(model=SMOLVLM, messages=[turn], max_tokens=50, extra_body={"temperature": 0})
        assert message.content[0].text == answer
        assert claude.count_tokens(model=SMOLVLM, messages=[turn]).input_tokens == length

    second = client.chat.completions.create(model=SMOLVLM, messages=[asking(SIGN, "Colour?")], max_tokens=4)
    assert second.usage.prompt_tokens_details.cached_tokens > second.usage.prompt_tokens - 2 * 16
    assert tiles(cluster) == {"decode": before["decode"], "prefill": before["prefill"] + 5}


def test_the_real_model_follows_float32_transformers(cluster):
    from transformers import AutoModelForImageTextToText

    messages = [asking(saved(sign("CLOSED", "blue", (400, 300)), "JPEG"), "Describe this picture.", detail="low")]
    body = dict(messages=messages, temperature=0, max_tokens=16, logprobs=True)
    ours = cluster.http.post(CHAT, json=body).raise_for_status().json()["choices"][0]["logprobs"]["content"]

    processor = their_processor(SMOLVLM)
    inputs = their_inputs(processor, messages, do_image_splitting=False)
    reply = [processor.tokenizer.encode(entry["token"], add_special_tokens=False)[0] for entry in ours]
    tokens = torch.cat([inputs.input_ids, torch.tensor([reply[:-1]])], 1)
    with torch.no_grad():
        model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        logprobs = model(tokens, pixel_values=inputs.pixel_values).logits[0, -len(reply) :].log_softmax(1)
    expected = logprobs[range(len(reply)), reply]
    # The server computes in bfloat16.
    assert (torch.tensor([entry["logprob"] for entry in ours]) - expected).abs().mean() < 0.03
    assert (logprobs.amax(1) - expected).max() < 0.15


def test_the_server_does_not_fetch_an_unlisted_url(cluster, hosts):
    part = {"type": "image_url", "image_url": {"url": f"http://{hosts[1].domain}/sign"}}
    response = cluster.http.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]})
    assert response.status_code == 400 and "--allowed-media-domains" in response.text and hosts[1].visits == []
