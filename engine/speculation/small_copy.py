"""Gives a worker a low-bit copy of its model to draft with, without holding up its start or its streams."""

import logging
import subprocess
import sys
from dataclasses import replace

from ...configs.settings import EngineConfig
from ..engine import Engine
from ..loading.load import Loaded, load_small_copy
from ..loading.memory import has_room
from ..runner import Runner
from . import packer
from .drafter import Drafter

log = logging.getLogger(__name__)
LEAST_WEIGHT_BYTES = 64 << 20  # a smaller model's steps are not bound by reading its weights


class CopyMaker:
    def __init__(self, loaded: Loaded, settings: EngineConfig, engine: Engine) -> None:
        self._loaded, self._settings, self._engine = loaded, settings, engine
        self._wanted = loaded.small_copy if _is_wanted(loaded, settings, engine) else None
        self._packer: subprocess.Popen[bytes] | None = None

    def tend(self) -> None:
        """Does whatever is due, if no request is running: mapping the copy takes longer than a step."""
        if self._wanted is None or self._engine.scheduler.running:
            return
        if self._packer is not None and self._packer.poll() is None:
            return
        if self._wanted.cached:
            self._wanted = None
            self._adopt()
        elif self._packer is None:
            log.info("Making a small copy of the model to draft with, in the background")
            settings = self._loaded.checkpoint.settings.model_dump_json(), self._settings.model_dump_json()
            command = [sys.executable, "-P", "-m", packer.__name__, *settings]
            self._packer = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        else:
            self._wanted = None
            log.warning("Making a small copy of the model failed with status %d", self._packer.returncode)

    def _adopt(self) -> None:
        engine, small = self._engine, replace(self._loaded, model=load_small_copy(self._loaded))
        engine.speculator.proposers.append(Drafter(small.backend, Runner(small, engine.pages, engine.scheduler)))
        log.info("Drafting with a small copy of the model")


def _is_wanted(loaded: Loaded, settings: EngineConfig, engine: Engine) -> bool:
    return (
        settings.speculate == "auto"
        and settings.draft_model is None
        and not engine.scheduler.cache.stateful  # drafting would move the model's own state
        and loaded.weight_bytes >= LEAST_WEIGHT_BYTES
        and loaded.small_copy is not None
        and has_room(loaded.weight_bytes + loaded.small_copy.size + loaded.blocks * loaded.plan.block_bytes)
    )
