"""The process that packs a model's small copy and compiles its kernels, in time that nothing else wants."""

import os
import sys
import threading
from dataclasses import replace


def pack(model: str, engine: str) -> None:
    """Takes a `ModelConfig` and an `EngineConfig` as JSON."""
    import torch

    from ...configs.checkpoint import Checkpoint
    from ...configs.settings import EngineConfig, ModelConfig
    from ..cache.cache import Cache
    from ..cache.pages import Pages
    from ..loading.load import load, load_small_copy
    from ..runner import Runner
    from ..scheduler import Scheduler
    from .drafter import warm

    torch.set_num_threads(1)
    settings = EngineConfig.model_validate_json(engine).model_copy(update={"threads": 1})
    loaded = load(Checkpoint.open(ModelConfig.model_validate_json(model)), settings)
    cache = Cache(loaded.plan.groups, len(loaded.plan.groups))
    pages, scheduler = Pages(loaded.backend, loaded.plan, cache), Scheduler(cache, 1, 1)
    warm(Runner(replace(loaded, model=load_small_copy(loaded)), pages, scheduler), scheduler, 1)


def _exit_with_worker() -> None:
    os.read(sys.stdin.fileno(), 1)  # the worker never writes, so this returns when its end closes
    os._exit(1)


if __name__ == "__main__":
    os.nice(19)  # before torch is imported, which is a good part of the work
    threading.Thread(target=_exit_with_worker, daemon=True).start()
    pack(*sys.argv[1:])
