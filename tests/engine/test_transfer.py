"""Each side of a transfer against a peer that the test plays, honestly or not."""

import random
import time
from contextlib import closing

import msgspec
import pytest
import torch
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from splitserve.configs.settings import LinkConfig
from splitserve.engine.protocol.messages import Report, Source, Submit, ToWorker
from splitserve.engine.protocol.request import Request, Sampling, Thinking
from splitserve.engine.protocol.sockets import Sockets, arrivals
from splitserve.engine.router_link import RouterLink
from splitserve.engine.transfer import sender
from splitserve.engine.transfer.messages import Blocks, Cancel, Credit, Failure, Fetch, ToReceiver, ToSender
from support.engines import Engines

FUZZ = settings(max_examples=300, derandomize=True, deadline=None, database=None)
PROMPT = random.Random(0).choices(range(49152), k=100)
REQUEST = Request("a", PROMPT, 6, Sampling(seed=1), logprobs=1)
encode = msgspec.msgpack.encode


@pytest.fixture(scope="module")
def expected(tiny_model):
    with Engines(tiny_model) as engines:
        return engines.run(REQUEST)


class FakePrefill:
    """Sends whatever the test likes."""

    def __init__(self, engines, folder):
        self.engines = engines
        self.socket = engines.sockets.listen(f"ipc://{folder}/kv")
        engines.source = Source("fake", f"ipc://{folder}/kv")

    def start(self, request=REQUEST):
        ticket = self.engines.submit(request)
        fetches = []

        def fetched():
            for peer, frame in arrivals(self.socket):
                message = msgspec.msgpack.decode(frame.buffer, type=ToSender)
                if isinstance(message, Fetch):
                    self.peer = peer.bytes
                    fetches.append(message)
            return fetches

        self.engines.until(fetched)
        return ticket, fetches[0].transfer

    def send(self, *frames):
        self.socket.send_multipart([self.peer, *frames])
        assert zmq.select(self.engines.decode.receiver.sockets, [], [], 10)[0]
        self.engines.decode.receiver.poll()


@pytest.fixture(scope="module")
def true_pages(tiny_model):
    with Engines(tiny_model) as engines:
        engines.submit(REQUEST)
        engines.step()
        (pages,) = engines.decode.pages.read(range(2), engines.decode.scheduler.running[0].tables[0].blocks[:3]).wait()
        return pages.numpy().tobytes()


@pytest.mark.parametrize("ending", ["silence", "failure", "disconnect"])
def test_half_a_transfer_is_kept_and_the_rest_computed(tiny_model, tmp_path, expected, true_pages, ending):
    with Engines(tiny_model, timeout=1 if ending == "silence" else 300) as engines:
        prefill = FakePrefill(engines, tmp_path)
        ticket, transfer = prefill.start()
        prefill.send(encode(Blocks(transfer, "fake", 0, 0, 3, 0, 2, 48)), true_pages)
        prefill.send(encode(Blocks(transfer, "fake", 0, 3, 3, 0, 1, 96)), bytes(len(true_pages) // 2))  # one layer only
        if ending == "failure":
            prefill.send(encode(Failure(transfer, "no")))
        elif ending == "disconnect":
            prefill.socket.close()
        assert engines.finish([ticket]) == expected
        assert (engines.decode.tokens_computed, engines.decode.receiver.failures) == (100 - 48 + 5, 1)


def test_late_data_lands_nowhere(tiny_model, tmp_path, expected, true_pages):
    with Engines(tiny_model, blocks=7, max_model_len=112) as engines:
        prefill = FakePrefill(engines, tmp_path)
        aborted, late = prefill.start(replace(REQUEST, prompt=PROMPT[::-1]))
        engines.decode.abort(aborted)
        ticket, transfer = prefill.start()
        prefill.send(encode(Blocks(late, "fake", 0, 0, 3, 0, 2, 48)), bytes(len(true_pages)))
        prefill.send(encode(Blocks(transfer, "fake", 0, 0, 3, 0, 2, 48)), true_pages)
        prefill.send(encode(Blocks(late, "fake", 0, 3, 3, 0, 2, 48)), bytes(len(true_pages)))
        prefill.send(encode(Failure(transfer, "no")))
        assert engines.finish([ticket]) == expected


damages = st.tuples(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3), st.sampled_from([None] * 4 + [1, 30])
)


def damaged(data, damage):
    """The bytes with a few of them overwritten, and perhaps cut short."""
    data, (changes, length) = bytearray(data), damage
    for place, value in changes:
        data[place % len(data)] = value
    return bytes(data[:length])


def test_fuzzed_blocks_write_only_the_sequences_own(tiny_model, tmp_path):
    with Engines(tiny_model, blocks=16, max_model_len=112, prefix_caching=False, timeout=300) as engines:
        prefill, engine = FakePrefill(engines, tmp_path), engines.decode
        pool, size = engine.pages.settled(), engine.pages.block_bytes
        numbers = st.sampled_from([0, 0, 1, 1, 2, 3, 6, 7, 17, -1, 2**31 - 1, 2**40])

        layers = st.sampled_from([(0, 2), (0, 2), (0, 1), (1, 1), (1, 2), (0, 3), (2, 1), (0, 0)])
        places = st.tuples(
            st.sampled_from([0] * 6 + [1]),
            st.none() | numbers,
            numbers,
            layers,
            st.sampled_from(["fake"] * 4 + ["other"]),
        )
        shapes = st.tuples(st.sampled_from([0, 0, 0, -1, 4, size]), st.sampled_from([2, 2, 2, 2, 1, 3]))

        @FUZZ
        @given(st.lists(st.tuples(places, shapes, st.just(([], None)) | damages), min_size=1, max_size=4))
        def fuzz(messages):
            pool.fill_(1)
            ticket, transfer = prefill.start()
            (sequence,) = engine.scheduler.running
            own = sequence.received
            for (group, first, count, layers, epoch), (excess, frames), damage in messages:
                header = Blocks(
                    transfer, epoch, group, len(sequence.received) if first is None else first, count, *layers, 0
                )
                payload = bytes(max(0, min(count, 17) * size * layers[1] // 2 + excess))
                prefill.send(*[damaged(encode(header), damage), payload, b""][:frames])
            written = (pool != 1).transpose(0, 2).flatten(1).any(1)
            engine.abort(ticket)
            assert set(torch.nonzero(written)[:, 0].tolist()) <= set(own) and len(own) <= 6
            assert engine.scheduler.cache.pool.in_use == 0

        fuzz()
        assert engine.receiver.bytes_received > 0 and engine.receiver.failures > 0


class FakeDecode:
    def __init__(self, engines):
        self.engines, self.info = engines, engines.prefill.info
        self.socket = engines.sockets.dial(self.info.kv_address)
        self.fetch = Fetch(1, self.info.id, self.info.layout, PROMPT[:96], [0], b"", 0)
        self.heard = []

    def send(self, data):
        self.socket.send(data)
        assert self.engines.prefill.sender.socket.poll(10_000)
        self.engines.step()

    def listen(self):
        self.heard += [msgspec.msgpack.decode(frames[0].buffer, type=ToReceiver) for frames in arrivals(self.socket)]
        return self.heard

    def blocks(self):
        return sum(message.count for message in self.listen() if isinstance(message, Blocks))


def test_a_mismatched_fetch_is_refused_by_name(tiny_model):
    with Engines(tiny_model) as engines:
        decode = FakeDecode(engines)
        for fields, cause in [
            (dict(layout=replace(decode.info.layout, dtype="float16")), "dtype"),
            (dict(layout=replace(decode.info.layout, block_size=32)), "block_size"),
            (dict(epoch="earlier"), "another worker"),
            (dict(tokens=[49152] * 16), "token id"),
            (dict(firsts=[6]), "out of range"),
        ]:
            decode.send(encode(replace(decode.fetch, **fields)))
            assert cause in engines.until(decode.listen).pop().reason
        assert engines.prefill.steps == 0


def test_credit_bounds_what_is_sent_and_a_silent_peer_loses_its_lease(tiny_model, monkeypatch):
    monkeypatch.setattr(sender, "WINDOW_BYTES", 0)
    with Engines(tiny_model, timeout=1, max_num_batched_tokens=16) as engines:
        decode = FakeDecode(engines)
        decode.send(encode(decode.fetch))
        engines.until(lambda: decode.blocks() == 2)
        decode.send(encode(Credit(1, 1)))
        engines.until(lambda: decode.blocks() == 3)
        engines.until(lambda: engines.prefill.scheduler.cache.pool.in_use == 6)
        engines.wait_clean()
        assert decode.blocks() == 3


def test_a_long_queue_is_not_a_dead_peer(tiny_model, expected):
    with Engines(tiny_model, split=True, timeout=1) as engines:
        engines.prefill.scheduler.max_sequences = 0
        ticket, end = engines.submit(REQUEST), time.monotonic() + 1.5
        engines.until(lambda: time.monotonic() > end)
        engines.prefill.scheduler.max_sequences = 1
        assert engines.finish([ticket]) == expected
        assert (engines.prefill.tokens_computed, engines.decode.receiver.failures) == (96, 0)


def test_a_fetch_that_arrives_during_a_long_step_is_kept_alive(tiny_model, expected):
    with Engines(tiny_model, split=True, timeout=1) as engines:
        kept, dropped = engines.submit(REQUEST), engines.submit(replace(REQUEST, prompt=PROMPT[::-1]))
        engines.decode.step()
        engines.decode.abort(dropped)
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            engines.prefill.sender.beat()  # all that it does while it computes
            engines.decode.step()
            engines.decode.receiver.beat()
            time.sleep(0.01)
        assert not engines.prefill.scheduler.waiting, "the step's own thread alone may touch the scheduler"
        assert engines.finish([kept]) == expected
        assert (engines.prefill.tokens_computed, engines.decode.receiver.failures) == (96, 0)


def test_a_submit_out_of_bounds_is_answered(tmp_path):
    with closing(Sockets(LinkConfig())) as sockets:
        router = sockets.listen(f"ipc://{tmp_path}/router")
        link = RouterLink("router", sockets.dial(f"ipc://{tmp_path}/router"), 300)
        link.socket.send(b"")
        worker, _ = router.recv_multipart()
        router.send_multipart([worker, encode(Submit(7, replace(REQUEST, sampling=Sampling(top_p=2.0))))])
        assert link.socket.poll(10_000) and list(link.receive()) == []
        (output,) = msgspec.msgpack.decode(router.recv_multipart()[1], type=Report).outputs
        assert (output.ticket, output.finish) == (7, "error") and "top_p" in output.error


def test_fuzzed_messages_never_stop_a_worker(tiny_model, tmp_path, expected):
    with Engines(tiny_model, max_model_len=128) as engines:
        decode, engine = FakeDecode(engines), engines.decode
        router = engines.sockets.listen(f"ipc://{tmp_path}/router")
        link = RouterLink("router", engines.sockets.dial(f"ipc://{tmp_path}/router"), 300)
        link.socket.send(b"")
        worker, _ = router.recv_multipart()
        sampling = Sampling(0.5, 0.9, 5, 0.1, 1, 1, 1.1, {3: 1}, 4, 1)
        request = Request("a", PROMPT[:20], 3, sampling, 1, [2], 2, 2, Thinking(4, 5, [5], True, 1), 2, None, b"s", 1)
        submit = encode(Submit(1, request, [9], Source("gone", f"ipc://{tmp_path}/gone")))
        for_sender = [encode(message) for message in (decode.fetch, Credit(1, 2), Cancel(1))]
        assert isinstance(msgspec.msgpack.decode(submit, type=ToWorker), Submit)

        @FUZZ
        @given(*(st.builds(damaged, st.sampled_from(some), damages) | st.binary() for some in (for_sender, [submit])))
        def fuzz(to_sender, to_worker):
            decode.socket.send(to_sender)
            router.send_multipart([worker, to_worker])
            assert link.socket.poll(10_000) and engine.sender.socket.poll(10_000)
            for message in link.receive():
                engine.submit(message)
            for _ in range(4):
                engine.step()

        fuzz()
        while engine.scheduler.running:
            engine.step()
        assert engine.steps > 0 and engines.run(REQUEST) == expected


def test_workers_that_swap_roles_do_not_wait_for_each_other(tiny_model, expected):
    with Engines(tiny_model, split=True, max_num_seqs=1) as engines:
        tickets = [engines.submit(REQUEST)]
        engines.source = Source(engines.decode.info.id, engines.decode.info.kv_address)
        engines.decode, engines.prefill = engines.prefill, engines.decode
        tickets.append(engines.submit(REQUEST))
        engines.until(lambda: all(engines.results[ticket].finish for ticket in tickets), seconds=10)
        assert engines.finish(tickets) == expected * 2
        engines.wait_clean()
