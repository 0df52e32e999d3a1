"""A model's files, and the facts in them that need no weights."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from .errors import StartupError
from .folders import cache_folder
from .settings import ModelConfig

METADATA = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja"]
METADATA += ["*processor_config.json"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True)
class Checkpoint:
    settings: ModelConfig
    folder: Path

    @classmethod
    def open(cls, settings: ModelConfig) -> Self:
        """Downloads the small files only; `weight_files` fetches the rest."""
        local = Path(settings.model).expanduser()
        checkpoint = cls(settings, local if local.is_dir() else _metadata(settings.model))
        for name in ("config.json", "tokenizer.json"):
            if not (checkpoint.folder / name).is_file():
                raise StartupError(f"{settings.model} has no {name}, so it is not a model that splitserve can load")
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The language model's fields, which a multimodal checkpoint nests and may leave to transformers' defaults."""
        if not isinstance(inner := self.config.get("text_config"), dict):
            return self.config
        if not {"vocab_size", "max_position_embeddings"} <= inner.keys():
            from transformers import CONFIG_MAPPING

            defaults = CONFIG_MAPPING[inner["model_type"]] if inner.get("model_type") in CONFIG_MAPPING else None
            inner = {key: getattr(defaults, key, None) for key in ("vocab_size", "max_position_embeddings")} | inner
        whole = ("architectures", "tie_word_embeddings", "dtype", "torch_dtype")
        return self.config | inner | {key: self.config[key] for key in whole if self.config.get(key) is not None}

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    @property
    def eos_ids(self) -> list[int]:
        """Those that the config and the generation config declare."""
        declared = [config.get("eos_token_id") for config in (self.config, self.text_config, self.generation_config)]
        ids = {token for value in declared for token in (value if isinstance(value, list) else [value])}
        return sorted(token for token in ids if token is not None and 0 <= token < self.vocab_size)

    @property
    def vocab_size(self) -> int:
        return self._required("vocab_size")

    @cached_property
    def max_model_len(self) -> int:
        trained, wanted = self._required("max_position_embeddings"), self.settings.max_model_len
        if wanted is not None and wanted > trained:
            raise StartupError(f"--max-model-len {wanted} is more than the model's context of {trained} tokens")
        return wanted or trained

    @cached_property
    def config_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def tokenizer_digest(self) -> str:
        return hashlib.sha256((self.folder / "tokenizer.json").read_bytes()).hexdigest()[:16]

    def weight_files(self) -> list[Path]:
        """The safetensors shards, downloaded if they are not here yet."""
        if self._shards() is None and not Path(self.settings.model).expanduser().is_dir():
            _download(self.settings.model, WEIGHTS, revision=self.folder.name)
        if (shards := self._shards()) is None:
            raise StartupError(f"{self.settings.model} has no complete model.safetensors weights")
        return shards

    def _shards(self) -> list[Path] | None:
        names = set(self.read_json("model.safetensors.index.json").get("weight_map", {}).values())
        paths = [self.folder / name for name in sorted(names) or ["model.safetensors"]]
        return paths if all(path.is_file() for path in paths) else None

    def _required(self, key: str) -> int:
        if not isinstance(value := self.text_config.get(key), int):
            kind = self.config.get("model_type", "unknown")
            raise StartupError(f"{self.settings.model} ({kind}) is not supported: its config.json has no {key}")
        return value


def _metadata(name: str) -> Path:
    """Leaves the network alone once a download has been seen to finish; Hugging Face's cache may hold only a part."""
    note = cache_folder() / "snapshots" / hashlib.sha256(f"{name} {METADATA}".encode()).hexdigest()[:32]
    if (note / "config.json").is_file() and (note / "tokenizer.json").is_file():
        return note.resolve()
    folder = _download(name, METADATA)
    with suppress(OSError):  # without the note, the next start only asks again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.unlink(missing_ok=True)
        note.symlink_to(folder)
    return folder


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"{name} is neither a folder nor a model that Hugging Face serves: {reason}") from None
