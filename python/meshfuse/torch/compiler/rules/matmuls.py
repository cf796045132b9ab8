"""Matmuls that meshfuse calls the library for. The others are steps that call PyTorch's op."""

import torch

import meshfuse as mf
from meshfuse.torch.compiler.rules.registry import Operand, Result, UnsupportedError, rule

aten = torch.ops.aten


def _check_precision(result: Result, x: mf.Tensor) -> None:
    if not mf.is_floating(x.dtype) or mf.size_of(x.dtype) == 1:
        raise UnsupportedError("its operands are integers or fp8")
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if x.dtype == mf.DType.F32 and result.device.type == "cuda" and allows_tf32:
        raise UnsupportedError("TF32 is allowed, and meshfuse would multiply in full f32")


@rule(aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)
def matmul(result: Result, a: mf.Tensor, b: mf.Tensor, out_dtype: object = None) -> mf.Tensor:
    _check_precision(result, a)
    return mf.matmul(a, b, result.dtype)


@rule(aten.addmm.default)
def addmm(
    result: Result, bias: mf.Tensor, a: mf.Tensor, b: mf.Tensor, *, beta: Operand = 1, alpha: Operand = 1
) -> mf.Tensor:
    _check_precision(result, a)
    if bias.rank > 1 or any(isinstance(factor, mf.Tensor) or factor != 1 for factor in (beta, alpha)):
        raise UnsupportedError("it adds more than a bias, which PyTorch does within the matmul")
    return mf.linear(a, mf.transpose(b, 0, 1), bias)


@rule(aten.linear.default)  # PyTorch decomposes it, but it comes back beside a collective
def linear(result: Result, x: mf.Tensor, weight: mf.Tensor, bias: mf.Tensor | None = None) -> mf.Tensor:
    _check_precision(result, x)
    return mf.linear(x, weight, bias)


@rule(aten._scaled_mm.default)
def scaled_mm(
    result: Result,
    a: mf.Tensor,
    b: mf.Tensor,
    scale_a: mf.Tensor,
    scale_b: mf.Tensor,
    bias: mf.Tensor | None = None,
    scale_result: mf.Tensor | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> mf.Tensor:
    if bias is not None or scale_result is not None or use_fast_accum:
        raise UnsupportedError("it has a bias, a scale for its result, or fast accumulation")
    return mf.scaled_matmul(a, b, scale_a, scale_b, result.dtype)
