"""Kernels read addresses, but a PyTorch tensor's values need not lie at its address."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import meshfuse as mf


def arrived(x: torch.Tensor) -> torch.Tensor:
    """Waits for the collective that is filling `x`, if there is one. On a GPU only the stream waits."""
    while isinstance(x, AsyncCollectiveTensor):
        x.trigger_wait()
        x = x.elem
    return x


def in_plain_memory(name: str, x: torch.Tensor) -> torch.Tensor:
    """`x` itself if a kernel can read it, and else a copy. Errors call it `name`."""
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise mf.Error(f"'{name}' is a {type(x).__name__}, which keeps its values in its own way")
    if x._is_zerotensor():  # what autograd gives for a gradient that it knows to be zero
        return torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
    if x.is_nested or not torch._C._has_storage(x) or torch._is_functional_tensor(x):
        raise mf.Error(f"'{name}' has no dense memory: it is sparse, nested, or inside a transform like vmap")
    # A file that is mapped into memory may hold a tensor at any byte.
    if x.is_neg() or x.is_conj() or x.data_ptr() % x.element_size() != 0:
        return x.detach().clone()
    return x
