"""Every operation in plain torch: slow, short, and what the other back ends are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from .batch import Batch
from .interface import DELTA_TAPS, Activation, Backend, DeltaNet, Draws, Experts, HeadNorms, Matrix, Scores

WORD = 0xFFFFFFFF


def gumbel_noise(keys: Tensor, tokens: Tensor) -> Tensor:
    """Noise as a pure function of a 64-bit key and a token id, so that any worker can repeat any draw."""

    def scramble(x: Tensor) -> Tensor:
        x = (x ^ (x >> 16)) * 0x85EBCA6B & WORD
        x = (x ^ (x >> 13)) * 0xC2B2AE35 & WORD
        return x ^ (x >> 16)

    bits = scramble(scramble(tokens ^ (keys & WORD)) + (keys >> 32 & WORD) & WORD)
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


class ReferenceBackend(Backend):
    arithmetic = "torch"
    kv_format = "token-major"
    tile_rows = 64

    def __init__(self, dtype: torch.dtype) -> None:
        self.device, self.dtype = torch.device("cpu"), dtype

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return table.weight[tokens].float()

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(hidden.float(), weight.shape, weight, epsilon)

    def add_norm(self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor) -> Tensor:
        return residual + self.norm(x, weight, epsilon)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return x * (functional.gelu(gates, approximate="tanh") if activation == "gelu" else gates.sigmoid())

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        result = functional.linear(x.float(), matrix.weight.float(), matrix.bias)
        if matrix.gated:
            result = functional.silu(result[:, : matrix.outputs]) * result[:, matrix.outputs :]
        return result if residual is None else result + residual

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def rotate_and_cache(
        self, qkv: Tensor, rotary: Tensor, pages: Tensor, batch: Batch, norms: HeadNorms | None = None
    ) -> Tensor:
        kv_heads, _, _, block_size, head_dim = pages.shape
        heads = qkv.float().unflatten(1, (-1, head_dim))
        queries, keys = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads]
        if norms is not None:
            queries, keys = self.norm(queries, norms.query, norms.epsilon), self.norm(keys, norms.key, norms.epsilon)
        cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)
        half = cos.shape[-1]
        first, second, still = torch.cat([queries, keys], dim=1).split([half, half, head_dim - 2 * half], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, still], dim=-1)
        for side, written in enumerate([rotated[:, -kv_heads:], heads[:, -kv_heads:]]):
            by_slot = pages[:, :, side].permute(1, 2, 0, 3)
            by_slot[batch.slots // block_size, batch.slots % block_size] = written.to(pages.dtype)
        return rotated[:, :-kv_heads].flatten(1)

    def attend(
        self, queries: Tensor, pages: Tensor, tiles: Tensor, blocks: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        block_size, head_dim = pages.shape[-2:]
        heads = queries.float().unflatten(1, (-1, head_dim)).transpose(0, 1)
        result = torch.empty_like(heads)
        for row, rows, position, table in tiles.tolist():
            length = position + rows
            reach = window or length
            first = max(0, position + 1 - reach)
            own = pages[:, blocks[table : table - (-length // block_size)]]
            keys, values = (own[:, :, half].flatten(1, 2)[:, first:length].float() for half in (0, 1))
            ages = torch.arange(position, length)[:, None] - torch.arange(first, length)
            visible = (ages >= 0) & (ages < reach)
            result[:, row : row + rows] = functional.scaled_dot_product_attention(
                heads[:, row : row + rows], keys, values, visible, scale=scale, enable_gqa=True
            )
        return result.transpose(0, 1).flatten(1)

    def delta_net(self, x: Tensor, net: DeltaNet, pages: Tensor, batch: Batch) -> Tensor:
        dim, heads, history = len(net.norm), net.value_heads, DELTA_TAPS - 1
        inputs, gates, strengths, paces = x.float().split([net.channels, heads * dim, heads, heads], dim=1)
        strengths, decays = strengths.sigmoid(), (net.rates * functional.softplus(paces + net.biases)).exp()
        words, sizes = pages.view(torch.float32).transpose(0, 1), [heads * dim * dim, history * net.channels]
        result = torch.empty(len(x), heads, dim)
        for first, rows, position, table, kept in batch.runs.tolist():
            source, target = batch.blocks[table : table + 2 * net.state_blocks].chunk(2)
            saved = words[source].contiguous() if position else torch.zeros(words[source].shape)
            matrices, latest = saved.view(-1)[: sum(sizes)].split(sizes)
            state = matrices.view(heads, dim, dim)
            padded = torch.cat([latest.view(history, -1), inputs[first : first + rows]])
            for step, row in enumerate(range(first, first + rows)):
                mixed = functional.silu((padded[step : step + DELTA_TAPS] * net.taps).sum(0)).view(-1, dim)
                units = mixed[:-heads] * (mixed[:-heads].square().sum(1, keepdim=True) + 1e-6).rsqrt()
                query, key = units.repeat_interleave(heads // net.key_heads, 0)[..., None].chunk(2)
                state *= decays[row, :, None, None]
                state += key * ((mixed[-heads:] - (state * key).sum(1)) * strengths[row, :, None])[:, None]
                result[row] = (state * query).sum(1) * dim**-0.5
                if step + 1 == kept:
                    latest.copy_(padded[kept : kept + history].flatten())
                    words[target] = saved
        return self.norm(result, net.norm, net.epsilon).flatten(1) * functional.silu(gates)

    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor) -> Tensor:
        routed = scores[:, : experts.routed]
        ranks = routed.argsort(descending=True, stable=True).argsort()
        shares = routed.softmax(1) * (ranks < experts.chosen)
        if experts.renormalise:
            shares /= shares.sum(1, keepdim=True)
        shares = torch.cat([shares, scores[:, experts.routed :].sigmoid()], dim=1)
        inner = self.linear(x, experts.gate_up).unflatten(1, (experts.count, -1))
        down = experts.down.weight.float().unflatten(0, (experts.count, -1))
        return residual + torch.einsum("re,rei,eoi->ro", shares, inner, down)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        ids = torch.arange(logits.shape[1], device=logits.device)
        if draws.allowed is not None:
            logits = logits.masked_fill(draws.allowed[:, ids // 32] >> ids % 32 & 1 == 0, -torch.inf)
        greedy = draws.temperature == 0
        scaled = (logits - logits.amax(1, keepdim=True)) / draws.temperature.masked_fill(greedy, 1)[:, None]

        ranked = scaled.sort(descending=True).values
        last = draws.top_k.masked_fill(draws.top_k == 0, len(ids)).clamp(max=len(ids)).long() - 1
        ranked = ranked.masked_fill(ranked < ranked.gather(1, last[:, None]), -torch.inf)
        shares = ranked.double().softmax(1)
        needed = (shares.cumsum(1) - shares < draws.top_p[:, None]) | (draws.top_p[:, None] == 1)
        last = torch.minimum(last, (needed.sum(1) - 1).clamp(min=0))
        floor = torch.maximum(ranked.gather(1, last[:, None]), draws.min_p.log()[:, None])

        noisy = (scaled + gumbel_noise(draws.keys[:, None], ids)).masked_fill(scaled < floor, -torch.inf)
        return torch.where(greedy, logits.argmax(1), noisy.argmax(1))

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        logprobs = logits.log_softmax(1)
        ids = logits.sort(descending=True, stable=True).indices[:, :top]
        return Scores(logprobs.gather(1, tokens[:, None])[:, 0], ids, logprobs.gather(1, ids))
