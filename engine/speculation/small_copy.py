"""Gives a worker a low-bit copy of its model to draft with, without holding up its start or its streams."""

import logging
import subprocess
import sys
import threading
from dataclasses import replace

from ...configs.settings import EngineConfig
from ..engine import Computing, Engine
from ..loading.load import Loaded, SmallCopy, load_small_copy
from ..loading.memory import has_room
from ..models.families import Model
from ..runner import Runner
from .drafter import Drafter, warm

log = logging.getLogger(__name__)
LEAST_WEIGHT_BYTES = 64 << 20  # a smaller model's steps are not bound by reading its weights


class CopyMaker:
    def __init__(self, loaded: Loaded, settings: EngineConfig, engine: Engine) -> None:
        self._loaded, self._settings, self._engine = loaded, settings, engine
        self._to_make = loaded.small_copy if self._is_wanted() else None
        self._made: Model | None = None

    def tend(self, computing: Computing) -> None:
        """The first call starts the work. The first one after that with no request running ends it."""
        engine = self._engine
        if self._to_make is not None:
            threading.Thread(target=self._make, args=(self._to_make,), name="small-copy", daemon=True).start()
            self._to_make = None
        elif self._made is not None and not engine.scheduler.running:
            with computing():
                runner = Runner(replace(self._loaded, model=self._made), engine.pages, engine.scheduler)
                warm(runner, engine.scheduler, 1)
            engine.speculator.proposers.append(Drafter(self._loaded.backend, runner))
            self._made = None
            log.info("Drafting with a small copy of the model")

    def _is_wanted(self) -> bool:
        loaded = self._loaded
        return (
            self._settings.speculate == "auto"
            and self._settings.draft_model is None
            and not self._engine.scheduler.cache.stateful  # drafting would move the model's own state
            and loaded.weight_bytes >= LEAST_WEIGHT_BYTES
            and loaded.small_copy is not None
            and has_room(loaded.weight_bytes + loaded.small_copy.size + loaded.blocks * loaded.plan.block_bytes)
        )

    def _make(self, copy: SmallCopy) -> None:
        """On a side thread, which only waits and maps: packing here would contend with steps for the interpreter."""
        if not copy.cached:
            log.info("Making a small copy of the model to draft with, in the background")
            settings = self._loaded.checkpoint.settings.model_dump_json(), self._settings.model_dump_json()
            command = [sys.executable, "-P", "-m", f"{__package__}.packer", *settings]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as packer:
                complaint = packer.stderr.read().strip().rpartition("\n")[2] if packer.stderr else ""
            if not copy.cached:
                log.warning("Going without a small copy; packing ended with status %d %s", packer.returncode, complaint)
                return
        self._made = load_small_copy(self._loaded)
