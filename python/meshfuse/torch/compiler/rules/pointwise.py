import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import inductor_prims

import meshfuse as mf
from meshfuse.torch.compiler.rules.registry import AnyBuild, Operand, Result, is_float, rule
from meshfuse.torch.compiler.rules.rounding import FP8, cast_as_pytorch
from meshfuse.torch.tensors import dtype_of

aten = torch.ops.aten


def _is_tensor(x: object) -> bool:
    return isinstance(x, mf.Tensor) and not x.is_number


def _promoted(operands: Sequence[Any], dtype: mf.DType) -> Sequence[Any]:
    """The operands of an op that computes in `dtype`, cast where meshfuse's own promotion would differ."""
    # Integers become floats of PyTorch's default dtype, which for meshfuse is always f32.
    if mf.is_floating(dtype) and not any(_is_tensor(x) and is_float(x) for x in operands):
        return [mf.cast(x, dtype) if _is_tensor(x) else x for x in operands]
    # The cast that follows every rule then overflows as PyTorch does.
    if dtype in FP8:
        return [mf.cast(x, mf.DType.F32) if _is_tensor(x) else x for x in operands]
    return operands


def _arithmetic(*ops: Any) -> Callable[[AnyBuild], AnyBuild]:
    """Like `rule`, for an op that computes in the dtype of its result."""

    def register(build: AnyBuild) -> AnyBuild:
        rule(*ops)(lambda result, *args, **kwargs: build(result, *_promoted(args, result.dtype), **kwargs))
        return build

    return register


def _same(function: Callable[..., mf.Tensor], *ops: Any) -> None:
    _arithmetic(*ops)(lambda result, *args: function(*args))


def _comparison(function: Callable[..., mf.Tensor], *ops: Any) -> None:
    @rule(*ops)
    def compare(result: Result, *operands: Any) -> mf.Tensor:
        if any(map(is_float, operands)):
            operands = tuple(_promoted(operands, dtype_of(torch.get_default_dtype())))
        # Both sides are first rounded to the dtype that any op on them has, and there they may overflow.
        if any(_is_tensor(x) and x.dtype in FP8 for x in operands):
            common = mf.maximum(*operands).dtype
            operands = tuple(cast_as_pytorch(result.tensor(x), common, result.device) for x in operands)
        return function(*operands)


# These have the same names.
for name in [
    *("abs", "bitwise_not", "ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "isnan", "log", "log1p"),
    *("log2", "logical_not", "neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sign", "silu", "sin"),
    *("sqrt", "tanh", "trunc", "floor_divide", "logical_and", "logical_or", "maximum", "minimum"),
]:
    _same(getattr(mf, name), getattr(aten, name).default)
for name in ["mul", "div", "remainder", "fmod", "bitwise_and", "bitwise_or", "bitwise_xor"]:
    _same(getattr(mf, name), getattr(aten, name).Tensor, getattr(aten, name).Scalar)
for name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    _comparison(getattr(mf, name), getattr(aten, name).Tensor, getattr(aten, name).Scalar)
for name, operator in [("bitwise_left_shift", aten.__lshift__), ("bitwise_right_shift", aten.__rshift__)]:
    shift = getattr(aten, name)
    _same(
        getattr(mf, name),
        shift.Tensor,
        shift.Tensor_Scalar,
        shift.Scalar_Tensor,
        operator.Tensor,
        operator.Scalar,
    )
_same(mf.pow, aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
_same(mf.clamp, aten.clamp.default, aten.clamp.Tensor)


@rule(aten.where.self)
def where(result: Result, condition: mf.Tensor, a: mf.Tensor, b: mf.Tensor) -> mf.Tensor:
    return mf.where(condition, result.cast(a), result.cast(b))


def _is_one(x: Operand) -> bool:
    return isinstance(x, int | float) and x == 1


@_arithmetic(aten.add.Tensor, aten.add.Scalar)
def add(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> mf.Tensor:
    return mf.add(a, b) if _is_one(alpha) else result.wide(a) + result.wide(b) * alpha


@_arithmetic(aten.sub.Tensor, aten.sub.Scalar)
def sub(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> mf.Tensor:
    return mf.sub(a, b) if _is_one(alpha) else result.wide(a) - result.wide(b) * alpha


@_arithmetic(inductor_prims.fma)  # Dynamo's form of `addcmul_` and the like, where the factor is a tensor
def multiply_add(result: Result, a: Operand, b: Operand, c: Operand) -> mf.Tensor:
    return result.wide(a) * result.wide(b) + result.wide(c)


@_arithmetic(aten.div.Tensor_mode)
def divide(result: Result, a: Operand, b: Operand, *, rounding_mode: str | None) -> mf.Tensor:
    if rounding_mode is None:
        return mf.div(a, b)
    if rounding_mode == "floor":
        return mf.floor_divide(a, b)
    return mf.trunc(mf.div(a, b)) if mf.is_floating(result.dtype) else mf.sub(a, mf.fmod(a, b)) // b


@rule(aten.logical_xor.default)
def logical_xor(result: Result, a: mf.Tensor, b: mf.Tensor) -> mf.Tensor:
    return mf.ne(mf.logical_not(a), mf.logical_not(b))


@rule(aten.isinf.default)
def isinf(result: Result, x: mf.Tensor) -> mf.Tensor:
    return mf.eq(mf.abs(x), math.inf)


@_arithmetic(aten.log10.default)
def log10(result: Result, x: mf.Tensor) -> mf.Tensor:
    return mf.log(result.wide(x)) / math.log(10)


@_arithmetic(aten.gelu.default)
def gelu(result: Result, x: mf.Tensor, *, approximate: str = "none") -> mf.Tensor:
    if approximate == "none":
        return mf.gelu(x)
    x = result.wide(x)
    return 0.5 * x * (1 + mf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@rule(aten.clone.default, aten.lift_fresh_copy.default, aten._to_copy.default)
def convert(result: Result, x: mf.Tensor, **placement: Any) -> mf.Tensor:
    return result.cast(x)


@rule(torch.ops.prims.convert_element_type.default)
def convert_element_type(result: Result, x: mf.Tensor, dtype: torch.dtype) -> mf.Tensor:
    return result.cast(x)


@rule(aten.copy.default, aten.copy_.default)
def copy(result: Result, target: mf.Tensor, source: mf.Tensor, non_blocking: bool = False) -> mf.Tensor:
    extra = max(source.rank - target.rank, 0)  # leading dims of extent 1
    return mf.expand(mf.reshape(source, source.shape[extra:]) if extra else source, result.shape)
