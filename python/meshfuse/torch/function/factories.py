"""Tensors that the body of a fused function makes from nothing. They have the arguments of `Fusion`'s."""

from collections.abc import Sequence

import torch

import meshfuse as mf
from meshfuse.torch.function.trace import current_trace
from meshfuse.torch.tensors import dtype_of


def _ours(dtype: mf.DType | torch.dtype) -> mf.DType:
    return dtype_of(dtype) if isinstance(dtype, torch.dtype) else dtype


def arange(dtype: mf.DType | torch.dtype, count: mf.Size | int) -> mf.Tensor:
    """0, 1, ..., count - 1."""
    return current_trace("arange").fusion.arange(_ours(dtype), count)


def full(
    dtype: mf.DType | torch.dtype, shape: Sequence[mf.Size | int], value: mf.Tensor | float
) -> mf.Tensor:
    return current_trace("full").fusion.full(_ours(dtype), shape, value)


def rand(
    shape: Sequence[mf.Size | int], seed: mf.Tensor | int | None = None, stream: mf.Tensor | int = 0
) -> mf.Tensor:
    """Uniform f32 in [0, 1), the same under every sharding.

    Without a seed, each call of the fused function draws one from PyTorch's generator, and each use of `rand`
    has a stream of its own.
    """
    trace = current_trace("rand")
    return trace.fusion.rand(shape, *(trace.next_random_stream() if seed is None else (seed, stream)))
