"""Teaches Numba vectors, pointer arithmetic, and primitives that are written as LLVM IR."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

LANES = 16  # of every vector; LLVM splits one over as many registers as the processor needs
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}

# These names only document: Numba and LLVM do the checking.
Builder: TypeAlias = Any
Value: TypeAlias = Any
Vector: TypeAlias = Any
Pointer: TypeAlias = Any

I1, I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (1, 8, 16, 32, 64)), ir.FloatType()

# Numba has no 16-bit floats on the CPU, so two integer types carry their bits. `load` and `store` convert them.
BF16, FP16 = types.uint16, types.int16

# The fields of a kernel's arguments. `compiler` decides what the last two point to.
Floats = Annotated[Any, types.float32]
Ints = Annotated[Any, types.int32]
Words = Annotated[Any, types.int64]
Stored = Annotated[Any, "stored"]  # weights and KV
Operands = Annotated[Any, "operand"]  # what weights and KV are multiplied with


class VectorType(types.Type):
    def __init__(self, lane: str) -> None:
        super().__init__(f"vector_{lane}")


FLOATS, BITS, MASK = VectorType("float32"), VectorType("uint32"), VectorType("bool")
LANE_TYPES = {FLOATS: F32, BITS: I32, MASK: I1}


def vector_of(lane: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(lane, lanes)


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, vector_of(LANE_TYPES[kind]))


@dataclass(frozen=True)
class Address:
    """A pointer as a primitive sees it."""

    b: Builder
    value: Value
    element: Any

    def __add__(self, count: Value) -> "Address":
        return Address(self.b, self.b.gep(self.value, [I64(count) if isinstance(count, int) else count]), self.element)

    def to(self, kind: Any) -> Value:
        return self.b.bitcast(self.value, kind.as_pointer())

    def read(self, kind: Any) -> Value:
        return self.b.load(self.to(kind), align=1)

    def write(self, value: Value) -> None:
        self.b.store(value, self.to(value.type), align=1)

    def follow(self) -> "Address":
        return Address(self.b, self.b.load(self.value), self.element.dtype)


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def broadcast(b: Builder, value: Value) -> Value:
    """A vector as it is; a scalar in every lane."""
    if isinstance(value.type, ir.VectorType):
        return value
    value = b.trunc(value, I32) if value.type == I64 else value
    blank = vector_of(value.type)(None)
    return b.shuffle_vector(b.insert_element(blank, value, I32(0)), blank, vector_of(I32)(None))


def pick(b: Builder, vector: Value, order: Iterable[int]) -> Value:
    """A vector of the lanes that `order` names."""
    chosen = list(order)
    return b.shuffle_vector(vector, vector, vector_of(I32, len(chosen))(chosen))


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that kernels may call."""
    options: dict[str, Any] = OPTIONS | {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lets kernels call `emit(builder, *arguments)` as `emit(*arguments)`.

    `result` is a Numba type, or a function from the arguments' types to one. Integers arrive as int64, floats as
    float32 and pointers as `Address`.
    """

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        _define(emit, (lambda *_: result) if isinstance(result, types.Type) else result)
        _lower(emit, emit, types.VarArg(types.Any))
        return emit

    return register


def _define(name: Any, result: Callable[..., Any]) -> None:
    class Template(AbstractTemplate):
        key = name

        def generic(self, arguments: Any, _: Any) -> Any:
            kind = result(*arguments)
            return None if kind is None else signature(kind, *arguments)

    infer_global(name, types.Function(Template))


def _lower(name: Any, emit: Callable[..., Any], *pattern: Any) -> None:
    @lower_builtin(name, *pattern)
    def lower(context: Any, b: Builder, called: Any, values: Any) -> Value:
        def argument(value: Value, kind: Any) -> Any:
            if isinstance(kind, types.CPointer):
                return Address(b, value, kind.dtype)
            if isinstance(kind, types.Integer | types.Float):
                return context.cast(b, value, kind, types.float32 if isinstance(kind, types.Float) else types.int64)
            return value

        value = emit(b, *map(argument, values, called.args))
        if isinstance(value, Address):
            return b.bitcast(value.value, context.get_value_type(called.return_type))
        return context.get_dummy_value() if called.return_type == types.void else value


def _vector_operator(name: Any, on_floats: str | None, on_bits: str | None, comparison: str | None = None) -> None:
    def result(*kinds: Any) -> Any:
        vector = next((kind for kind in kinds if isinstance(kind, VectorType)), None)
        return MASK if vector and comparison else vector

    def emit(b: Builder, *operands: Value) -> Value:
        left, right = (broadcast(b, operand) for operand in operands)
        instruction = getattr(b, str(on_floats if left.type.element == F32 else on_bits))
        return instruction(comparison, left, right) if comparison else instruction(left, right)

    _define(name, result)
    for pattern in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        _lower(name, emit, *pattern)


_vector_operator(operator.add, "fadd", "add")
_vector_operator(operator.sub, "fsub", "sub")
_vector_operator(operator.mul, "fmul", "mul")
_vector_operator(operator.truediv, "fdiv", None)
_vector_operator(operator.and_, None, "and_")
_vector_operator(operator.xor, None, "xor")
_vector_operator(operator.lshift, None, "shl")
_vector_operator(operator.rshift, None, "lshr")
_vector_operator(operator.lt, "fcmp_ordered", "icmp_signed", "<")
_vector_operator(operator.gt, "fcmp_ordered", "icmp_signed", ">")
_vector_operator(operator.ge, "fcmp_ordered", "icmp_signed", ">=")
_vector_operator(operator.eq, "fcmp_ordered", "icmp_signed", "==")

_define(operator.add, lambda pointer, _: pointer if isinstance(pointer, types.CPointer) else None)
_lower(operator.add, lambda _, pointer, count: pointer + count, types.CPointer, types.Integer)


@primitive(types.int64)
def address_of(b: Builder, pointer: Address) -> Value:
    return b.ptrtoint(pointer.value, I64)


@primitive(lambda _, model: model)
def pointer_like(_: Builder, pointer: Address, _model: Address) -> Address:
    return pointer


@primitive(lambda _, model: types.CPointer(model))
def table_of(_: Builder, pointer: Address, _model: Address) -> Address:
    """`pointer`, as an array of pointers like the model."""
    return pointer
