"""Real workers of sizes 2 and 1 behind a router, and what becomes of ranks when one of them is lost."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from transformers import AutoModelForCausalLM

from splitserve.configs.settings import EngineConfig
from splitserve.server.launch.devices import share_out
from support.checkpoints import write_tiny_llama
from support.cluster import Cluster, is_running, wait_for
from support.families import their_logprobs
from support.traffic import Answer, ask, random_prompt

SAMPLED = dict(max_tokens=16, seed=1, ignore_eos=True, logprobs=0)
LEADER = """
import sys
from splitserve.engine.parallel.processes import Followers
followers = Followers()
followers.start()
followers.watch()
print(flush=True)
followers.patience = float(input())
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(
        tmp_path_factory.mktemp("uneven"), hidden_size=96, num_attention_heads=6, num_key_value_heads=3
    )


@pytest.fixture(scope="module")
def cluster(model):
    flags = ["--disaggregate", "always", "--threads", 1, "--device", "cpu", "--peer-timeout", 30]
    with Cluster(model, 0, 0, flags=flags, wait=False) as cluster:
        cluster.two = cluster.start_worker("prefill", ["--tensor-parallel-size", 2])
        cluster.one = cluster.start_worker("decode")
        cluster.wait_ready()
        yield cluster


def assign(cluster, prefill, decode):
    for role, process in dict(prefill=prefill, decode=decode).items():
        cluster.http.post(f"/workers/{cluster.describe(process)['id']}/role", json={"role": role}).raise_for_status()


def error(model, prompt, answer):
    """The mean distance of a reply's log-probabilities from transformers'."""
    choice = answer.choices[0]
    exact = their_logprobs(AutoModelForCausalLM.from_pretrained(model), prompt + choice.tokens)[len(prompt) - 1 :]
    return (exact - exact.new_tensor(choice.logprobs["token_logprobs"])).abs().mean()


@pytest.mark.parametrize(("prefill", "decode"), [("two", "one"), ("one", "two")])
def test_prefill_and_decode_may_differ_in_size(cluster, model, prefill, decode):
    prompt, decoder = random_prompt(prefill, 300), getattr(cluster, decode)
    assign(cluster, getattr(cluster, prefill), decoder)
    answer = ask(cluster, SAMPLED | {"prompt": prompt})
    cluster.wait_clean()
    print(f"mean error {error(model, prompt, answer):.1e}")
    assert error(model, prompt, answer) < 1e-3
    assert cluster.describe(decoder)["kv_bytes_received"] == 288 * 2 * 3 * 2 * 16 * 4
    assert cluster.describe(decoder)["transfers_failed"] == 0


def test_size_is_part_of_the_arithmetic_alone(cluster):
    one, two = cluster.describe(cluster.one), cluster.describe(cluster.two)
    assert one["layout"] == two["layout"] and two["arithmetic"] == one["arithmetic"] + " in 2 ranks"


def test_ranks_listen_only_on_loopback(cluster):
    ranks = [psutil.Process(cluster.two.pid), *cluster.two.children()]
    assert {socket.laddr.ip for rank in ranks for socket in rank.net_connections()} == {"127.0.0.1"}


def test_a_dead_rank_ends_its_worker_and_the_stream_moves_on(cluster, model):
    assign(cluster, cluster.one, cluster.two)
    prompt, answer, (follower,) = random_prompt(0), Answer(), cluster.two.children()
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask, cluster, SAMPLED | dict(prompt=prompt, stream=True, max_tokens=1000), answer)
        wait_for(lambda: answer.arrivals)
        follower.kill()
        assert cluster.two.wait(10) == 1
        asked.result()
    assert len(answer.choices[0].tokens) == 1000 and error(model, prompt, answer) < 1e-3
    assert cluster.metric("splitserve_failovers_total") == 1


@pytest.fixture
def ranks():
    """A leader that only watches, and its follower."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", LEADER], text=True, **pipes) as leader:
        leader.stdout.readline()
        yield leader, psutil.Process(leader.pid).children()[0]
        leader.kill()


def test_a_dead_leader_leaves_no_rank(ranks):
    leader, follower = ranks
    leader.kill()
    wait_for(lambda: not is_running(follower))


@pytest.mark.parametrize(
    ("number", "patience", "fate"), [(signal.SIGKILL, 60, "died"), (signal.SIGSTOP, 1, "is silent")]
)
def test_an_idle_leader_notices_a_lost_rank(ranks, number, patience, fate):
    leader, follower = ranks
    print(patience, file=leader.stdin, flush=True)
    follower.send_signal(number)
    assert leader.wait(10) == 1 and f"Rank 1 {fate}" in leader.stderr.read()
    wait_for(lambda: not is_running(follower))


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [("0123", [("0,1", 0.8), ("2,3", 0.8)]), ("012", [("0,1", 0.4), ("2,0", 0.4)]), ("0", [("0", 0.4), ("0", 0.4)])],
)
def test_each_worker_is_dealt_a_gpu_for_each_rank(gpus, expected):
    shares = share_out(EngineConfig(tensor_parallel_size=2, gpu_memory_utilization=0.8), 2, list(gpus))
    assert [(share.gpu, share.engine.gpu_memory_utilization) for share in shares] == expected
