"""Kernels read addresses, but a PyTorch tensor's values need not lie at its address."""

from collections.abc import Sequence

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import meshfuse as mf


def arrived(x: torch.Tensor) -> torch.Tensor:
    """Waits for the collective that is filling `x`, if there is one. On a GPU only the stream waits."""
    while isinstance(x, AsyncCollectiveTensor):
        x.trigger_wait()
        x = x.elem
    return x


def why_unreadable(x: torch.Tensor) -> str | None:
    """What keeps a kernel from reading `x` even after a copy, once it has arrived. It does not wait."""
    while isinstance(x, AsyncCollectiveTensor):
        x = x.elem
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(x).__name__}, which keeps its values in its own way"
    if x._is_zerotensor():
        return None
    if x.is_nested or not torch._C._has_storage(x) or torch._is_functional_tensor(x):
        return "has no dense memory: it is sparse, nested, or inside a transform like vmap"
    return None


def in_plain_memory(name: str, x: torch.Tensor) -> torch.Tensor:
    """`x` itself if a kernel can read it, and else a copy. Errors call it `name`."""
    x = arrived(x)
    if obstacle := why_unreadable(x):
        raise mf.Error(f"'{name}' {obstacle}")
    if x._is_zerotensor():  # what autograd gives for a gradient that it knows to be zero
        return torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
    # A file that is mapped into memory may hold a tensor at any byte.
    if x.is_neg() or x.is_conj() or x.data_ptr() % x.element_size() != 0:
        return x.detach().clone()
    return x


def overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The positions of those whose range of addresses meets another's. All are in plain memory."""
    found = set()
    end, last = 0, 0  # of the one that reaches furthest
    for start, i in sorted((x.data_ptr(), i) for i, x in enumerate(tensors) if x.numel() > 0):
        x = tensors[i]
        if start < end:
            found |= {i, last}
        elements = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
        end, last = max((end, last), (start + elements * x.element_size(), i))
    return found
