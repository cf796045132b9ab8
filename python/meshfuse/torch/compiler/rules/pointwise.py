import math
from collections.abc import Callable
from typing import Any

import torch

import meshfuse as mf
from meshfuse.torch.compiler.rules.registry import Operand, Result, rule

aten = torch.ops.aten


def _same(function: Callable[..., mf.Tensor], *ops: Any) -> None:
    rule(*ops)(lambda result, *args: function(*args))


# These have the same names, and the same rules of promotion.
for name in [
    *("abs", "bitwise_not", "ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "isnan", "log", "log1p"),
    *("log2", "logical_not", "neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sign", "silu", "sin"),
    *("sqrt", "tanh", "trunc", "floor_divide", "logical_and", "logical_or", "maximum", "minimum"),
]:
    _same(getattr(mf, name), getattr(aten, name).default)
for name in [
    *("mul", "div", "remainder", "fmod", "eq", "ne", "lt", "le", "gt", "ge"),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
]:
    _same(getattr(mf, name), getattr(aten, name).Tensor, getattr(aten, name).Scalar)
_same(mf.pow, aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
_same(mf.clamp, aten.clamp.default, aten.clamp.Tensor)
_same(mf.where, aten.where.self)


def _is_one(x: Operand) -> bool:
    return isinstance(x, int | float) and x == 1


@rule(aten.add.Tensor, aten.add.Scalar)
def add(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> mf.Tensor:
    return mf.add(a, b) if _is_one(alpha) else result.wide(a) + result.wide(b) * alpha


@rule(aten.sub.Tensor, aten.sub.Scalar)
def sub(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> mf.Tensor:
    return mf.sub(a, b) if _is_one(alpha) else result.wide(a) - result.wide(b) * alpha


@rule(aten.div.Tensor_mode)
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


@rule(aten.log10.default)
def log10(result: Result, x: mf.Tensor) -> mf.Tensor:
    return mf.log(result.wide(x)) / math.log(10)


@rule(aten.gelu.default)
def gelu(result: Result, x: mf.Tensor, *, approximate: str = "none") -> mf.Tensor:
    if approximate == "none":
        return mf.gelu(x)
    x = result.wide(x)
    return 0.5 * x * (1 + mf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@rule(aten.clone.default, aten.lift_fresh_copy.default, aten._to_copy.default)
def convert(result: Result, x: mf.Tensor, **placement: Any) -> mf.Tensor:
    return mf.cast(x, result.dtype)


@rule(torch.ops.prims.convert_element_type.default)
def convert_element_type(result: Result, x: mf.Tensor, dtype: torch.dtype) -> mf.Tensor:
    return mf.cast(x, result.dtype)


@rule(aten.copy.default)
def copy(result: Result, target: mf.Tensor, source: mf.Tensor, non_blocking: bool = False) -> mf.Tensor:
    extra = max(source.rank - target.rank, 0)  # leading dims of extent 1
    return mf.expand(mf.reshape(source, source.shape[extra:]) if extra else source, result.shape)
