"""Draws a token for each row of logits."""

import hashlib
import struct

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Backend, Draws
from ..protocol.messages import Logprob
from .reply import Reply

COLDEST = 1e-5  # below this, dividing by the temperature could overflow, and the draw is greedy anyway


def sample(backend: Backend, logits: Tensor, replies: list[Reply]) -> list[int]:
    """Leaves `logits` as it found them, for `score`."""
    draws = _draws(replies, logits)
    if any(reply.penalties.ids for reply in replies):
        rows, ids, scales, shifts = _edits(replies, logits.device)
        plain = logits[rows, ids]
        logits[rows, ids] = torch.where(plain > 0, plain / scales, plain * scales) + shifts
        tokens = backend.sample(logits, draws)
        logits[rows, ids] = plain
    else:
        tokens = backend.sample(logits, draws)
    forced = (reply.thought.forced for reply in replies)
    return [drawn if must is None else must for drawn, must in zip(tokens.tolist(), forced, strict=True)]


def score(backend: Backend, logits: Tensor, tokens: list[int], tops: list[int]) -> list[Logprob]:
    """Each row's log-probability of its token, with as many alternatives as `tops` says."""
    scores = backend.score(logits, torch.tensor(tokens, device=logits.device), min(max(tops), logits.shape[1]))
    rows = zip(scores.chosen.tolist(), scores.top_ids.tolist(), scores.top_values.tolist(), tops, strict=True)
    return [Logprob(chosen, ids[:top], values[:top]) for chosen, ids, values, top in rows]


def _draws(replies: list[Reply], logits: Tensor) -> Draws:
    def column(values: list[float] | list[int], dtype: type[np.generic]) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(logits.device)

    settings = [reply.request.sampling for reply in replies]
    return Draws(
        temperature=column([s.temperature if s.temperature >= COLDEST else 0.0 for s in settings], np.float32),
        top_k=column([s.top_k for s in settings], np.int32),
        top_p=column([s.top_p for s in settings], np.float32),
        min_p=column([s.min_p for s in settings], np.float32),
        keys=column([_noise_key(reply) for reply in replies], np.int64),
        allowed=_allowed(replies, logits),
    )


def _noise_key(reply: Reply) -> int:
    """A draw depends on seed, choice and position alone, so it is the same wherever and whenever it is made."""
    counter = struct.pack("<QII", reply.request.sampling.seed, reply.request.sampling.choice, reply.length)
    return int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), signed=True)


def _allowed(replies: list[Reply], logits: Tensor) -> Tensor | None:
    rows = [row for row, reply in enumerate(replies) if reply.restricted]
    if not rows:
        return None
    masks = np.full((len(replies), -(-logits.shape[1] // 32)), 0xFFFFFFFF, np.uint32)
    for row in rows:
        replies[row].restrict(masks[row])
    return torch.from_numpy(masks.view(np.int32)).to(logits.device)


def _edits(replies: list[Reply], device: torch.device) -> list[Tensor]:
    edits = [reply.penalties for reply in replies]
    columns = [
        np.repeat(np.arange(len(edits)), [len(edit.ids) for edit in edits]),
        np.concatenate([edit.ids for edit in edits]),
        np.concatenate([edit.scales for edit in edits]),
        np.concatenate([edit.shifts for edit in edits]),
    ]
    return [torch.from_numpy(column).to(device) for column in columns]
