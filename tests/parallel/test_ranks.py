"""Divided models against transformers and against one rank, and the promise among workers of one size.

Most followers here are threads, which start at once. They still talk over their sockets and through gloo.
"""

import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Pipe
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from quantization.test_quantized_models import TOKENS, publish

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.errors import StartupError
from splitserve.configs.settings import EngineConfig, ModelConfig
from splitserve.engine.loading import load as loading
from splitserve.engine.parallel import processes
from splitserve.engine.parallel.follower import follow
from splitserve.engine.parallel.leader import load_ranks
from splitserve.engine.parallel.ranks import Group
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.speculation.costs import Costs
from support import engines as support
from support import families
from support.api import Offline
from support.checkpoints import SMALL_MODEL, write_tiny_llama, write_tiny_model
from support.families import our_logprobs, prompt, their_logprobs
from support.gpu import ON_GPU, gpu_backend
from support.pictures import asking, noise, saved, write_tiny_smolvlm

Engines = partial(support.Engines, threads=1, kv_cache_memory="8MiB")
UNEVEN = dict(hidden_size=192, initializer_range=0.1, num_attention_heads=6, num_key_value_heads=3, head_dim=16)
WIDER = dict(
    moe_intermediate_size=192, shared_expert_intermediate_size=192, linear_num_key_heads=3, linear_num_value_heads=6
)
LOOPING = Sampling(0.3, logit_bias={5: 30, 6: 30}, seed=2)
REQUESTS = [
    Request("short", prompt(1), 12, Sampling(0), logprobs=2),
    Request("scored", prompt(47), 12, Sampling(seed=1), logprobs=1, prompt_logprobs=1),
    Request("loops", prompt(33), 20, LOOPING, logprobs=1),
    Request("long", prompt(100, seed=1), 20, Sampling(top_k=9, seed=3), logprobs=1),
]


class Threads(processes.Followers):
    def start(self):
        def run():
            with suppress(EOFError, ConnectionError), theirs:
                follow(theirs)

        link, theirs = Pipe()
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self.callback(thread.join, 10)
        self.callback(link.close)
        self.links.append(link)
        return link


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(support, "Followers", Threads)
    monkeypatch.setattr("gc.freeze", lambda: None)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    options = dict(vocab_size=families.VOCABULARY, attention_bias=True, mlp_bias=True)
    return write_tiny_llama(tmp_path_factory.mktemp("uneven"), **options | UNEVEN)


def write_family(family, folder):
    """With three KV heads, and enough of everything else to follow them."""
    architecture, options = families.FAMILIES[family]
    config = families.config_of(family)
    config.update(UNEVEN | {name: value for name, value in WIDER.items() if name in options})
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # so that the state remembers
            parameter.data -= 5
    return write_tiny_model(folder, model), model


def values(result):
    return [logprob.value for logprob in result.logprobs]


def test_a_real_model_matches_transformers(threads):
    tokens = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL).encode(__doc__ + processes.__doc__)
    exact = their_logprobs(transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32), tokens)
    ours = our_logprobs(SMALL_MODEL, tokens, tensor_parallel_size=2, dtype="float32", kv_cache_memory="64MiB")
    print(f"mean error {(ours - exact).abs().mean():.1e}")
    assert (ours - exact).abs().mean() < 1e-3


@pytest.mark.parametrize("family", [family for family in families.FAMILIES if not family.endswith("full-first")])
def test_each_family_matches_transformers_through_a_transfer(threads, tmp_path, family):
    folder, model = write_family(family, tmp_path)
    request = Request("reply", prompt(70), 8, Sampling(seed=1), logprobs=0)
    with Engines(folder, split=True, tensor_parallel_size=2, max_num_batched_tokens=48) as engines:
        (result,) = engines.run(request)
        assert (engines.decode.tokens_computed, engines.decode.receiver.failures) == (70 - 64 + 7, 0)
        layout = engines.decode.info.layout
    assert values(result) == pytest.approx(
        their_logprobs(model, request.prompt + result.tokens)[-8:].tolist(), abs=1e-3
    )
    with Engines(folder) as engines:
        difference = engines.decode.info.layout.difference(layout)
    assert "--tensor-parallel-size 2" in difference if "qwen3.5" in family else difference is None


@pytest.mark.parametrize(("size", "dtype"), [(2, "bfloat16"), (3, "float32")])
def test_equal_bits_split_in_a_crowd_cached_offloaded_and_speculated(threads, llama, size, dtype, monkeypatch):
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: np.full(len(rows), float(len(rows) > 1)))
    monkeypatch.setattr("splitserve.engine.speculation.speculator.CALM_STEPS", 1)
    settings = dict(tensor_parallel_size=size, dtype=dtype, max_model_len=160)
    with Engines(llama, prefix_caching=False, speculate="off", **settings) as engines:
        alone = [engines.run(request)[0] for request in REQUESTS]
    tight = dict(blocks=11, kv_offload_memory="1MiB", max_num_batched_tokens=23)
    with Engines(llama, split=True, **settings | tight) as engines:
        assert engines.run(*REQUESTS) == alone
        received = engines.decode.receiver.bytes_received
        assert engines.run(*REQUESTS) == alone
        assert 0 < received == engines.decode.receiver.bytes_received  # evicted blocks came back from host memory
        assert engines.decode.speculator.accepted > 0
        engines.wait_clean()


def test_a_draft_model_runs_whole_on_the_leader(threads, llama, monkeypatch):
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: np.full(len(rows), float(len(rows) > 1)))
    with Engines(llama, tensor_parallel_size=2, speculate="off") as engines:
        plain = engines.run(REQUESTS[3])
    with Engines(llama, tensor_parallel_size=2, draft_model=str(llama), kv_cache_memory="32MiB") as engines:
        del engines.decode.speculator.proposers[0]
        assert engines.run(REQUESTS[3]) == plain
        assert engines.decode.speculator.accepted > 12


def test_int8_stays_close(threads, llama):
    exact = our_logprobs(llama, prompt(40))
    whole, divided = (our_logprobs(llama, prompt(40), quantization="int8", tensor_parallel_size=n) for n in (1, 2))
    assert 0 < (divided - exact).abs().mean() < 2 * (whole - exact).abs().mean()


def test_the_leader_shows_images_to_the_other_ranks(threads, tmp_path):
    folder = write_tiny_smolvlm(tmp_path)
    messages = [asking("See", saved(noise(90, 20)), "Well?")]
    request = Offline(folder).request(messages=messages, max_tokens=3, temperature=0, logprobs=True, ignore_eos=True)
    with Engines(folder) as one, Engines(folder, split=True, tensor_parallel_size=2) as two:
        assert values(two.run(request)[0]) == pytest.approx(values(one.run(request)[0]), abs=2e-4)


@pytest.mark.triton
@pytest.mark.skipif(ON_GPU, reason="it needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_back_end_with_fp8_blocks(tmp_path, monkeypatch):
    shape = dict(hidden_size=32, intermediate_size=384, num_hidden_layers=1, num_attention_heads=2, head_dim=128)
    expected = publish(write_tiny_llama(tmp_path / "plain", vocab_size=100, **shape), tmp_path / "fp8", "block")
    start = f"""
import runpy, sys
sys.path.append({str(Path(__file__).parents[1])!r})
from splitserve.engine.loading import load
from support import gpu, gpu_drivers
load.open_backend, load.choose_scheme = lambda *_: gpu.gpu_backend(), lambda *_: "fp8"
runpy.run_module({processes.__package__!r}, run_name="__main__")
"""
    monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-c", start])
    monkeypatch.setattr(loading, "open_backend", lambda *_: gpu_backend())
    monkeypatch.setattr(loading, "choose_scheme", lambda *_: "fp8")
    pytest.importorskip("support.gpu_drivers")
    ours = our_logprobs(tmp_path / "fp8", TOKENS[:3], tensor_parallel_size=2, max_num_batched_tokens=2)
    torch.testing.assert_close(ours, expected[range(2), TOKENS[1:3]], atol=1e-3, rtol=0)


def test_a_rank_loads_only_its_shard(llama):
    checkpoint, settings = Checkpoint.open(ModelConfig(model=str(llama))), EngineConfig(device="cpu", threads=1)
    whole = loading.load(checkpoint, settings)
    shards = [loading.load(checkpoint, settings, ranks=Group(rank, 3)) for rank in range(3)]
    norms = 2 * 2 * 192 * 4  # bytes of those in the layers, which every rank has
    assert sum(shard.weight_bytes for shard in shards) == whole.weight_bytes + 2 * norms
    assert [shard.plan.kv_heads for shard in shards] == [1, 1, 1]


@pytest.mark.parametrize(
    ("family", "size", "cause"),
    [
        ("mistral", 3, "num_key_value_heads of 2 allows at most 2"),
        ("qwen3-moe", 2, "moe_intermediate_size of 64 allows at most 1"),
        ("qwen3.5-full-first", 2, "linear_num_key_heads of 1"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_any_rank_starts(family, size, cause):
    checkpoint = Checkpoint.open(ModelConfig(model=str(families.tiny(family))))
    with processes.Followers() as followers:
        with pytest.raises(StartupError, match=f"--tensor-parallel-size {size} .*{cause}"):
            load_ranks(checkpoint, EngineConfig(device="cpu", tensor_parallel_size=size), followers)
        assert not followers.links


def test_a_follower_says_why_it_cannot_start(threads, llama):
    # The leader's one head fits in this pool, and the follower's two do not.
    with pytest.raises(StartupError, match=r"rank 1: .*raise --kv-cache-memory"):
        Engines(llama, tensor_parallel_size=2, kv_cache_memory="160KiB")
