"""A mixture of experts, in an MLP's place."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ...kernels.interface import Backend, Experts, Matrix
from ..parallel.ranks import Ranks
from ..weights import Weights
from .layers import Norm

WIDTH_STEP = 64


def check_experts(hidden: int, inner: int, routed: int, chosen: int) -> None:
    if hidden % WIDTH_STEP or inner % WIDTH_STEP:
        raise ValueError(f"with experts, hidden_size and moe_intermediate_size must be multiples of {WIDTH_STEP}")
    if chosen > routed:
        raise ValueError("num_experts_per_tok must be at most num_experts")


@dataclass(frozen=True)
class Mixture:
    norm: Norm
    router: Matrix
    experts: Experts
    ranks: Ranks  # each has a slice of every expert

    @classmethod
    def load(
        cls,
        weights: Weights,
        norm: Norm,
        hidden: int,
        inner: int,
        *,
        routed: int,
        chosen: int,
        renormalise: bool,
        shared: bool = False,
    ) -> Self:
        """A shared expert is stacked after the others, and its gate after the router's rows."""
        mlp, names = (
            weights.within("mlp").unquantized(),
            [f"experts.{i}" for i in range(routed)] + ["shared_expert"] * shared,
        )
        scores = {"gate": routed} | ({"shared_expert_gate": 1} if shared else {})
        gates_and_ups = {f"{name}.{part}": inner for part in ("gate_proj", "up_proj") for name in names}
        gate_up = mlp.matrix(gates_and_ups, hidden, gated=True)
        down = mlp.matrix({f"{name}.down_proj": hidden for name in names}, inner)
        router = mlp.matrix(scores, hidden)
        return cls(norm, router, Experts(gate_up, down, routed, chosen, renormalise, shared), weights.ranks)

    def add(self, ops: Backend, hidden: Tensor) -> Tensor:
        x = self.norm.apply(ops, hidden)
        scores = ops.logits(x, self.router)
        return self.ranks.total(ops, ops.mix_experts(x, scores, self.experts, self.ranks.once(ops, hidden)))
