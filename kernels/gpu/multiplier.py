"""Chooses how each matrix product is made: by cuBLAS, or by a Triton kernel that was faster or must be used."""

from collections.abc import Hashable
from functools import partial

import torch
import triton
from torch import Tensor

from ..interface import Matrix
from . import activations, products
from .activations import Norm
from .driver import Driver
from .products import FEW_ROWS, Shape


class Multiplier:
    def __init__(self, driver: Driver, reproducible: bool) -> None:
        self._driver, self._reproducible = driver, reproducible
        self.measuring = False  # only at start-up; a kind of product that it did not meet goes to cuBLAS
        self.choices: dict[Hashable, Shape | None] = {}

    def may_fuse(self, hidden: Tensor) -> bool:
        """A fused norm scales before it divides, which rounds differently and could overflow float16."""
        return len(hidden) <= FEW_ROWS and not self._reproducible and hidden.dtype != torch.float16

    def multiply(self, x: Tensor | Norm, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _multiply(x, matrix, residual, dtype, self._choose(x, matrix, residual, dtype))

    def _choose(self, x: Tensor | Norm, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype) -> Shape | None:
        source, weights = x.hidden if isinstance(x, Norm) else x, matrix.quantized or [matrix.weight]
        rows, card = len(source), self._driver.card
        fixed = products.fixed_shape(rows, source.dtype, matrix.gated, card)
        if self._reproducible:
            return fixed
        usual = fixed if matrix.quantized else None  # cuBLAS cannot widen 8-bit weights
        if not 0 < rows <= FEW_ROWS:
            return usual
        fusions = type(x), matrix.gated, matrix.bias is None, residual is None
        kind = triton.next_power_of_2(rows), *((part.shape, part.dtype) for part in weights), dtype, fusions
        if self.measuring and kind not in self.choices:
            trial = partial(_multiply, x, matrix, None if residual is None else residual.clone(), dtype)
            shapes = dict.fromkeys([usual, *products.streaming_shapes(rows, source.dtype, matrix.gated, card)])
            self.choices[kind] = min(shapes, key=lambda shape: self._driver.seconds(partial(trial, shape)))
        return self.choices.get(kind, usual)


def _multiply(
    x: Tensor | Norm, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype, shape: Shape | None
) -> Tensor:
    if shape is not None:
        return products.with_triton(x, matrix, residual, dtype, shape)
    plain = activations.norm(x, torch.empty_like(x.hidden)) if isinstance(x, Norm) else x
    return products.with_cublas(plain, matrix, residual, dtype)
