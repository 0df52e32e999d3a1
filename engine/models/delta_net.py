"""The gated delta net: a mixer that sums up a sequence in a state of fixed size."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import DELTA_TAPS, Backend, DeltaNet, Matrix
from ..cache.groups import Group, Recurrent
from ..weights import Weights
from .config import DecoderConfig, Size
from .layers import Output


class DeltaConfig(DecoderConfig, frozen=True, kw_only=True):
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Literal[16, 32, 64, 128]
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Literal[4] = DELTA_TAPS

    head_counts: ClassVar = "num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_value_head_dim != self.linear_key_head_dim:
            raise ValueError("linear_value_head_dim must equal linear_key_head_dim")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    @property
    def sections(self) -> tuple[int, int, int]:
        """The channels of queries, keys and values."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return keys, keys, self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def channels(self) -> int:
        return sum(self.sections)

    @property
    def state(self) -> Recurrent:
        """A float32 matrix for each value head, and the convolution's last inputs."""
        matrices = self.linear_num_value_heads * self.linear_key_head_dim**2
        return Recurrent(4 * (matrices + (DELTA_TAPS - 1) * self.channels))


@dataclass(frozen=True)
class GatedDeltaNet:
    inputs: Matrix
    net: DeltaNet
    out: Output

    @classmethod
    def load(cls, config: DeltaConfig, weights: Weights, group: Group) -> Self:
        own, heads, dim = weights.within("linear_attn"), config.linear_num_value_heads, config.linear_key_head_dim
        taps = own.tensor("conv1d.weight", config.channels, 1, DELTA_TAPS, sections=config.sections)
        net = DeltaNet(
            taps=taps.view(-1, DELTA_TAPS).T.contiguous(),
            rates=-own.tensor("A_log", heads).double().exp().float(),
            biases=own.tensor("dt_bias", heads),
            norm=own.vector("norm", dim),
            epsilon=config.rms_norm_eps,
            key_heads=config.linear_num_key_heads,
            value_heads=heads,
            state_blocks=group.width,
        )
        inputs = {"in_proj_qkv": config.channels, "in_proj_z": heads * dim, "in_proj_b": heads, "in_proj_a": heads}
        out = Output.load(own, "out_proj", config.hidden_size, heads * dim)
        return cls(own.matrix(inputs, config.hidden_size, sections=config.sections), net, out)

    def mix(self, ops: Backend, x: Tensor, pages: Tensor, batch: Batch, only_outputs: bool) -> Tensor:
        mixed = ops.delta_net(ops.linear(x, self.inputs), self.net, pages, batch)
        return ops.select(mixed, batch.output_rows) if only_outputs else mixed
