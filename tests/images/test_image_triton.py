"""An image through the Triton kernels and replayed graphs, against the reference."""

from functools import partial

import pytest
import torch

from splitserve.engine.protocol.images import Image
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.kernels.reference import ReferenceBackend
from support.engines import Engines
from support.gpu import ON_GPU, TRITON_MARKS, gpu_backend
from support.pictures import noise, saved, write_tiny_smolvlm

pytest.importorskip("triton")
from support.gpu_drivers import Capturing

pytestmark = TRITON_MARKS
# The interpreter's time grows with every width.
SHAPE = dict(vocab_size=100, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1)


def test_replayed_graphs_see_each_steps_embeddings(tmp_path):
    model = write_tiny_smolvlm(tmp_path, patch=16, **SHAPE)
    image = Image(saved(noise(90, 60)), b"digest", 1, 1, [1, 6])
    request = Request("image", [*range(3, 15)], 3, Sampling(temperature=0), logprobs=0, images=[image])

    def run(backend):
        with Engines(model, backend=backend, max_num_batched_tokens=4, max_num_seqs=1) as engines:
            return engines.run(request)[0]

    driver = None if ON_GPU else Capturing()
    result, expected = run(partial(gpu_backend, driver=driver)), run(partial(ReferenceBackend, torch.float32))
    assert result.tokens == expected.tokens and (ON_GPU or driver.replays >= 5)
    assert [p.value for p in result.logprobs] == pytest.approx([p.value for p in expected.logprobs], abs=2e-4)
