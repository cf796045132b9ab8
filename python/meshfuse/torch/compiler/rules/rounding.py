"""Casts that overflow as the installed PyTorch's do."""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

import meshfuse as mf
from meshfuse.torch.tensors import TORCH_DTYPES

FP8 = (mf.DType.F8E4M3, mf.DType.F8E5M2)


@functools.cache
def _saturates(dtype: mf.DType, device: torch.device) -> bool:
    """Releases of PyTorch differ on fp8, so this one is asked."""
    with _disable_current_modes():  # the compiler's own tensors are fake
        too_large = torch.full((), 1e9, dtype=torch.float32, device=device)
        return bool(too_large.to(TORCH_DTYPES[dtype]).float().isfinite())


def cast_as_pytorch(x: mf.Tensor, dtype: mf.DType, device: torch.device) -> mf.Tensor:
    return mf.cast(x, dtype, saturate=dtype in FP8 and x.dtype != dtype and _saturates(dtype, device))
