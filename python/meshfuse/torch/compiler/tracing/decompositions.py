"""Which of PyTorch's decompositions run before the backend sees a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.torch.compiler.tracing.dropout import philox_dropout
from meshfuse.torch.compiler.tracing.foreach import foreach_decompositions

aten = torch.ops.aten

# Core ATen keeps these whole, though their parts fuse.
_ALSO: list[Any] = [
    # In parts, the backward pass can keep a row's maximum and sum in place of a wide copy of the row.
    aten._log_softmax,
    aten._softmax,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.elu,
    aten.hardtanh,
    aten.leaky_relu,
    aten.linalg_vector_norm,
    aten.native_group_norm,
    aten.native_layer_norm,
]

# meshfuse has the first few itself. For the rest, PyTorch's one kernel beats their parts.
_KEPT_WHOLE = [
    aten.floor_divide,
    aten.index_add,
    aten.index_copy,
    aten.index_fill,
    aten.logsumexp,
    aten.roll,
    aten.silu,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._upsample_bicubic2d_aa,
    aten._upsample_bilinear2d_aa,
    aten.baddbmm,
    aten.col2im,
    aten.im2col,
    aten.mv,
    aten.unfold_backward,
]


def _select_scatter(x: torch.Tensor, source: torch.Tensor, dim: int, index: Any) -> Any:
    """PyTorch's own decomposition is a `where`, which would go over all of a tensor to write one row."""
    if not (guard_or_false(index < 0) or guard_or_false(index >= 0)):
        return NotImplemented  # the index comes from data
    start = index + x.shape[dim] if index < 0 else index
    return x.slice_scatter(source.unsqueeze(dim), dim, start, start + 1)


def _embedding_backward(
    gradient: torch.Tensor, index: torch.Tensor, rows: int, padding: int, scale_by_frequency: bool
) -> Any:
    """PyTorch's own adds into an f32 copy of the whole table, where `index_add` widens only some rows."""
    if scale_by_frequency or torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    index, gradient = index.flatten(), gradient.reshape(index.numel(), gradient.shape[-1])
    if padding >= 0:
        gradient = gradient.masked_fill((index == padding)[:, None], 0)
    return gradient.new_zeros(rows, gradient.shape[-1]).index_add(0, index, gradient)


def _cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """PyTorch's partitioner saves a `cat`, but computes a repeat again. Rotary embeddings repeat by `cat`."""
    x = tensors[0]
    if len(tensors) == 1 or any(other is not x for other in tensors) or x.ndim > 3:
        return NotImplemented  # from 4 dims on, a result may have its channels last
    dim %= x.ndim
    copies = x.unsqueeze(dim).expand(*x.shape[:dim], len(tensors), *x.shape[dim:])
    return copies.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)


@functools.cache
def decompositions(fuse_dropout: bool = False) -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions(_ALSO), **foreach_decompositions()}
    table[aten.select_scatter.default] = _select_scatter
    table[aten.embedding_dense_backward.default] = _embedding_backward
    table[aten.cat.default] = _cat
    if fuse_dropout:
        table[aten.native_dropout.default] = philox_dropout
    return {op: rule for op, rule in table.items() if getattr(op, "overloadpacket", op) not in _KEPT_WHOLE}
