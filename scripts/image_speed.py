"""Times SmolVLM describing a photograph-sized JPEG: through a prefill and a decode worker, and in transformers.

Both compute in bfloat16 on all cores, take turns, and are given a new picture each round.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.api import CHAT
from support.cluster import Cluster
from support.pictures import SMOLVLM, asking, noise, saved, their_inputs, their_processor

Message = dict[str, Any]
QUESTIONS = "Describe this picture in detail.", "Which colours does it have?"


def ours(cluster: Cluster, tokens: int, message: Message) -> None:
    body = {"messages": [message], "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    assert cluster.http.post(CHAT, json=body).raise_for_status().json()["usage"]["completion_tokens"] == tokens


def theirs(model: Any, processor: Any, tokens: int, message: Message) -> None:
    inputs = their_inputs(processor, [message]).to(torch.bfloat16)
    output = model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    assert output.shape[1] == inputs.input_ids.shape[1] + tokens


def seconds(answer: Callable[[Message], None], message: Message) -> float:
    started = time.perf_counter()
    answer(message)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="in each reply; 1 times the prompt alone")
    arguments = parser.parse_args()
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.bfloat16)
    processor = their_processor(SMOLVLM)
    theirs(model, processor, 2, asking(saved(noise(400, 20)), "Hello"))

    with Cluster(SMOLVLM, flags=["--dtype", "bfloat16"]) as cluster:
        split, plain = partial(ours, cluster, arguments.tokens), partial(theirs, model, processor, arguments.tokens)
        rounds = []
        for seed in range(arguments.rounds):
            picture = saved(noise(1600, 1200, seed), "JPEG")
            first, second = (asking(picture, question) for question in QUESTIONS)
            rounds.append((seconds(plain, first), seconds(split, first), seconds(split, second)))
        cluster.wait_clean()
        tiles = {worker["role"]: worker["tiles_encoded"] for worker in cluster.workers()}

    baseline, first, second = map(statistics.median, zip(*rounds, strict=True))
    print(f"transformers     {baseline:6.2f} s")
    print(f"splitserve       {first:6.2f} s   {baseline / first:.2f}x")
    print(f"second question  {second:6.2f} s")
    print(f"tiles encoded    {tiles}")


if __name__ == "__main__":
    main()
