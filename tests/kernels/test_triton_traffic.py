"""KV copies on streams that lag behind the host, where a missing wait gives the wrong pages."""

from array import array

import pytest
import torch

from support.gpu import ON_GPU, TRITON_MARKS, gpu_backend

pytest.importorskip("triton")
from splitserve.kernels.batch import BatchBuffers, Span
from splitserve.kernels.gpu import outbox
from support.gpu_drivers import Lagging, launches_go_to

pytestmark = [*TRITON_MARKS, pytest.mark.skipif(ON_GPU, reason="simulates streams in the interpreter")]
BLOCK = torch.tensor([1])
LAYER_BYTES = 2 * 16 * 16 * 4
UNTURNED = torch.tensor([1.0] * 8 + [0.0] * 8).repeat(16, 1)


class Worker:
    """Three layers of one head, and a ring that holds two layers of a block."""

    def __init__(self, shelf):
        self.driver = Lagging(shelf)
        self.driver.card = self.driver.card._replace(memory=128 * 2 * LAYER_BYTES)
        self.ops = gpu_backend(driver=self.driver)
        self.pool = self.ops.new_pool(3, 1, 2, 16, 16).zero_()

    def run(self, *writes):
        """Each (layer, value) fills that layer of the block."""

        def forward(batch):
            for layer, value in writes:
                self.ops.rotate_and_cache(torch.full((16, 48), float(value)), UNTURNED, self.pool[layer], batch)

        batch = BatchBuffers(16, 1, 16, 64, self.ops.device).fill([Span([0] * 16, 0, array("i", [1]), 0)])
        with launches_go_to(self.driver.submit):
            self.ops.run(forward, batch)

    def export(self, layer, by_handle=False):
        with launches_go_to(self.driver.submit):
            return self.ops.export_pages(self.pool[layer : layer + 1], BLOCK, by_handle)

    def take(self, layer, data, by_handle=False):
        with launches_go_to(self.driver.submit):
            self.ops.import_pages(self.pool[layer : layer + 1], BLOCK, data, by_handle)

    def held(self):
        return [layer[:, 1].unique().item() for layer in self.pool]

    def finish(self):
        self.ops.download([]).wait()
        return self.held()


def pages(value):
    return torch.full((LAYER_BYTES // 4,), float(value)).view(torch.uint8)


def value_of(download):
    return download.wait()[0].view(torch.float32).unique().item()


@pytest.fixture
def workers():
    shelf = {}
    return Worker(shelf), Worker(shelf)


@pytest.fixture
def worker(workers):
    return workers[0]


def test_a_layer_leaves_before_later_ones_are_computed(worker):
    worker.run((0, 1), (1, 2), (2, 3))
    first, last = worker.export(0), worker.export(2)
    assert not first.ready()
    assert (value_of(first), worker.held(), last.ready()) == (1, [1, 0, 0], False)
    assert value_of(last) == 3


def test_a_layer_that_is_written_twice_leaves_after_the_second_time(worker):
    worker.run((0, 1), (1, 2), (0, 3))
    assert value_of(worker.export(0)) == 3


def test_a_layer_that_the_latest_run_skipped_waits_for_the_one_before(worker):
    worker.run((0, 1))
    worker.run((1, 2))
    assert value_of(worker.export(0)) == 1


@pytest.mark.parametrize("overwrite", [lambda w: w.run((0, 9)), lambda w: w.take(0, pages(9))], ids=["run", "import"])
def test_a_later_write_waits_for_a_gather(worker, overwrite):
    worker.run((0, 1))
    leaving = worker.export(0)
    overwrite(worker)
    assert (worker.finish(), value_of(leaving)) == ([9, 0, 0], 1)


def test_an_import_is_not_overtaken_by_a_run_in_flight_and_can_be_passed_on(worker):
    worker.run((0, 1), (1, 2))
    data = pages(9)
    worker.take(0, data)
    data.zero_()
    assert (value_of(worker.export(0)), worker.finish()) == (9, [9, 2, 0])


def test_uploads_and_downloads_do_not_wait(worker):
    values = torch.arange(4).numpy()
    download = worker.ops.download([worker.ops.upload(values)])
    values[:] = 0
    assert not download.ready()
    assert download.wait()[0].tolist() == [0, 1, 2, 3]


def test_handles_reuse_the_ring_and_give_way_to_bytes_when_it_is_full(workers):
    sender, receiver = workers
    for lap in (10, 20, 30):
        sender.run((0, lap), (1, lap + 1), (2, lap + 2))
        sent = [sender.export(layer, by_handle=True).wait()[0] for layer in range(3)]
        assert [len(data) < 512 for data in sent] == [True, True, False]
        for layer, data in enumerate(sent):
            receiver.take(layer, data, by_handle=True)
        assert receiver.finish() == [lap, lap + 1, lap + 2]
    assert receiver.driver.opened == 1


def test_a_parcel_that_outlived_its_lease_is_refused_once_overwritten(workers, monkeypatch):
    sender, receiver = workers
    monkeypatch.setattr(outbox, "LEASE_SECONDS", -1)
    sender.run((0, 1), (1, 2), (2, 3))
    stale, _, fresh = (sender.export(layer, by_handle=True).wait()[0] for layer in range(3))
    with pytest.raises(ValueError, match="overwritten"):
        receiver.take(0, stale, by_handle=True)
    receiver.take(2, fresh, by_handle=True)
    assert receiver.finish() == [0, 0, 3]


def test_what_is_not_a_block_or_a_good_handle_is_a_value_error(workers):
    sender, receiver = workers
    (ticket,) = sender.export(0, by_handle=True).wait()
    with pytest.raises(ValueError, match=r"did not open: CUDA error: invalid argument$"):
        Worker({None: None, 0: None}).take(0, ticket, by_handle=True)
    too_long = ticket.clone()
    too_long[-2] = 0xFF  # the parcel's size ends the ticket
    for data, by_handle in [(ticket[:-1], True), (too_long, True), (pages(1)[1:], True), (ticket, False)]:
        with pytest.raises(ValueError):
            receiver.take(0, data, by_handle)
    assert receiver.finish() == [0, 0, 0]


def test_without_ipc_a_back_end_has_no_neighbourhood(monkeypatch, caplog):
    monkeypatch.setattr(Lagging, "share", lambda *_: torch.zeros(1).view(2))
    assert Worker({}).ops.neighbourhood is None and "CUDA IPC failed" in caplog.text
