"""How many blocks a worker's pool gets.

Budgets come from a device's total memory, never from what is free, so they do not depend on who started first.
"""

from pathlib import Path

import psutil
import torch
from pydantic import ByteSize

from ...configs.errors import StartupError
from ...configs.settings import EngineConfig
from ..cache.groups import CachePlan
from ..cache.tables import most_blocks

CPU_POOL_SHARE = 0.2  # of the memory beside the weights, which several workers share
CPU_POOL_BYTES = 4 << 30
GPU_WORKSPACE_BYTES = 3 << 30  # activations, logits, graphs, KV in transit and the CUDA context


def pool_blocks(settings: EngineConfig, device: torch.device, weight_bytes: int, plan: CachePlan, context: int) -> int:
    one_request = most_blocks(plan.groups, context, settings.step_tokens(device.type)) * plan.block_bytes
    if device.type == "cuda":
        total = int(torch.cuda.get_device_properties(device).total_memory * settings.gpu_memory_utilization)
        default = room = total - weight_bytes - GPU_WORKSPACE_BYTES
    else:
        total = _host_memory()
        room = total - weight_bytes
        default = max(min(int(room * CPU_POOL_SHARE), CPU_POOL_BYTES), min(one_request, room // 2))
    if room <= 0:
        raise StartupError(f"the weights need {_size(weight_bytes)}, and this worker has {_size(total)} in all")

    budget = settings.kv_cache_memory or default
    if budget > room:
        raise StartupError(f"--kv-cache-memory is {_size(budget)}, but only {_size(room)} is left beside the weights")
    if budget < one_request:
        raise StartupError(
            f"a request of {context} tokens needs {_size(one_request)} of KV, but the pool has {_size(budget)}: "
            "raise --kv-cache-memory or lower --max-model-len"
        )
    if settings.kv_offload_memory > _host_memory():
        raise StartupError(f"--kv-offload-memory is more than this host's {_size(_host_memory())}")
    return budget // plan.block_bytes


def has_room(worker_bytes: int) -> bool:
    """Whether a CPU worker of this size leaves the host enough for another's pool."""
    return worker_bytes <= (1 - CPU_POOL_SHARE) * _host_memory()


def _host_memory() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.exists() else "max"
    total = psutil.virtual_memory().total
    return min(total, int(stated)) if stated.isdigit() else total


def _size(count: int) -> str:
    return ByteSize(count).human_readable()
