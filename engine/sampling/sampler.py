"""Draws a token for each row of logits, without waiting for the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.interface import Backend, Draws
from ..protocol.messages import Logprob
from .reply import Reply


def sample(backend: Backend, logits: Tensor, replies: list[Reply], ahead: list[int] | None = None) -> Tensor:
    """Leaves `logits` as it found them, so that log-probabilities are the model's own.

    A row may be for a token that lies `ahead` of its reply's next. If that reply has rules, it is only a guess.
    """
    ruled = {row: reply for row, reply in enumerate(replies) if reply.has_rules}
    masked = {row: reply for row, reply in ruled.items() if not ahead[row]} if ahead else ruled
    draws = _draws(backend, replies, ahead, _allowed(backend, masked, logits))
    if not any(reply.penalties.ids for reply in ruled.values()):
        return backend.sample(logits, draws)
    rows, ids, scales, shifts = _edits(backend, ruled)
    plain = logits[rows, ids]
    logits[rows, ids] = torch.where(plain > 0, plain / scales, plain * scales) + shifts
    tokens = backend.sample(logits, draws)
    logits[rows, ids] = plain
    return tokens


def logprobs(scores: list[Tensor], tops: list[int]) -> list[Logprob]:
    """From the host's copy of `Scores`, with as many alternatives in each row as `tops` says."""
    rows = zip(*(column.tolist() for column in scores), tops, strict=True)
    return [Logprob(chosen, ids[:top], values[:top]) for chosen, ids, values, top in rows]


def _draws(backend: Backend, replies: list[Reply], ahead: list[int] | None, allowed: Tensor | None) -> Draws:
    count = len(replies)
    settings = np.frombuffer(b"".join([reply.settings for reply in replies]), np.int32).reshape(count, 6)
    streams = settings[:, :2].copy().view(np.uint64)[:, 0]
    positions = np.fromiter([reply.length for reply in replies], np.uint64, count)
    keys = _noise_keys(streams, positions + np.array(ahead, np.uint64) if ahead else positions)
    words = backend.upload(np.concatenate([keys.view(np.int32), settings[:, 2:].T.ravel()]))
    temperature, top_p, min_p = words[3 * count :].view(torch.float32).view(3, count)
    return Draws(temperature, words[2 * count : 3 * count], top_p, min_p, words[: 2 * count].view(torch.int64), allowed)


def _noise_keys(streams: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64. A draw depends on seed, choice and position alone, so it is the same wherever it is made."""
    keys = streams + positions * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> 27) * np.uint64(0x94D049BB133111EB)
    return (keys ^ keys >> 31).view(np.uint64)


def _allowed(backend: Backend, replies: dict[int, Reply], logits: Tensor) -> Tensor | None:
    rows = [row for row, reply in replies.items() if reply.restricted]
    if not rows:
        return None
    masks = np.full((len(logits), -(-logits.shape[1] // 32)), 0xFFFFFFFF, np.uint32)
    for row in rows:
        replies[row].restrict(masks[row])
    return backend.upload(masks.view(np.int32))


def _edits(backend: Backend, replies: dict[int, Reply]) -> list[Tensor]:
    edits = [reply.penalties for reply in replies.values()]
    columns = [
        np.repeat(list(replies), [len(edit.ids) for edit in edits]),
        np.concatenate([edit.ids for edit in edits]),
        np.concatenate([edit.scales for edit in edits]),
        np.concatenate([edit.shifts for edit in edits]),
    ]
    return [backend.upload(column) for column in columns]
