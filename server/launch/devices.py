"""Shares a host's GPUs among its workers, without loading CUDA into the launcher."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from ...configs.settings import EngineConfig


class Share(NamedTuple):
    engine: EngineConfig
    gpu: str | None  # for CUDA_VISIBLE_DEVICES


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.replace(",", " ").split() if gpu != "-1"]
    if shutil.which("nvidia-smi") is None:
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def share_out(engine: EngineConfig, workers: int, gpus: Sequence[str]) -> list[Share]:
    """Deals GPUs in turn, one for each rank. Workers that land on the same one divide its memory."""
    if not gpus:
        return [Share(engine, None)] * workers
    size = min(engine.tensor_parallel_size, len(gpus))  # a worker that gets too few says so
    dealt = [gpus[index % len(gpus)] for index in range(workers * size)]
    hands = [dealt[first : first + size] for first in range(0, len(dealt), size)]
    memories = [engine.gpu_memory_utilization / max(map(dealt.count, hand)) for hand in hands]
    return [
        Share(engine.model_copy(update={"gpu_memory_utilization": memory}), ",".join(hand))
        for hand, memory in zip(hands, memories, strict=True)
    ]
