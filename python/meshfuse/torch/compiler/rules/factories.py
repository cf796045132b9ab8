from collections.abc import Sequence
from typing import Any

import torch

import meshfuse as mf
import meshfuse.torch.compiler.tracing.dropout  # defines torch.ops.meshfuse.rand
from meshfuse.torch.compiler.rules.registry import Extent, Kind, Operand, Result, is_float, rule

aten = torch.ops.aten


@rule(aten.full.default, aten.full_like.default, kind=Kind.FACTORY)
def full(result: Result, shape_or_like: Any, value: Operand, **placement: Any) -> mf.Tensor:
    return result.fusion.full(result.dtype, result.shape, result.element(value))


@rule(aten.scalar_tensor.default, kind=Kind.FACTORY)
def scalar_tensor(result: Result, value: Operand, **placement: Any) -> mf.Tensor:
    return result.fusion.full(result.dtype, [], result.element(value))


@rule(aten.arange.start_step, kind=Kind.FACTORY)
def arange(result: Result, start: Operand, end: Operand, step: Operand = 1, **placement: Any) -> mf.Tensor:
    whole = not is_float(start) and not is_float(step)
    exact = mf.DType.F64 if mf.is_floating(result.dtype) and not whole else mf.DType.I64
    first, stride = (result.fusion.full(exact, [], x) for x in (start, step))
    return first + result.fusion.arange(exact, result.shape[0]) * stride


@rule(torch.ops.meshfuse.rand.default)
def rand(result: Result, seed: mf.Tensor, shape: Sequence[Extent]) -> mf.Tensor:
    return result.fusion.rand(result.shape, seed)
