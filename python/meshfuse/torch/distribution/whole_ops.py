"""Ops that stand for PyTorch's composites in a recorded graph, and the calls that become them.

Left alone, `linear` would merge the batch with the sequence, though two axes may cut those. Attention would
become one device's kernel, and a norm or a loss would lose the derivative that meshfuse has for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

IGNORED_TARGET = -100

# These are only traced, never run. An op without a derivative of its own still passes `requires_grad` on.
_library = torch.library.Library("meshfuse_whole", "DEF")


def _define(schema: str, on_fake_tensors: Callable[..., torch.Tensor]) -> Any:
    name = _library.define(schema)
    torch.library.register_fake(f"meshfuse_whole::{name}", on_fake_tensors, lib=_library)
    return getattr(torch.ops.meshfuse_whole, name).default


linear = _define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", F.linear)
matmul = _define("matmul(Tensor a, Tensor b) -> Tensor", torch.matmul)
attention = _define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float? scale, "
    "bool grouped) -> Tensor",
    lambda q, k, v, mask, dropout, causal, scale, grouped: F.scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped
    ),
)
cross_entropy = _define(
    "cross_entropy(Tensor logits, Tensor target) -> Tensor",
    lambda logits, target: logits.new_empty(target.shape),
)
norm = _define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centred) -> Tensor",
    lambda x, weight, bias, eps, centred: x.new_empty(x.shape),
)
stop_gradient = _define(
    "stop_gradient(Tensor x) -> Tensor", lambda x: x.new_empty_strided(x.shape, x.stride())
)
straight_through = _define(  # the values of x, whose gradient goes to `old`
    "straight_through(Tensor x, Tensor old) -> Tensor", lambda x, old: x.new_empty(x.shape)
)
rand = _define(
    "rand(int[] shape, Device device) -> Tensor",
    lambda shape, device: torch.empty(shape, dtype=torch.float32, device=device),
)

# Each function below takes the dtype of eager's result, which autocast may have chosen, and then eager's own
# arguments. It returns None for a call that is better recorded in parts.


def _linear(
    dtype: torch.dtype, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> Any:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _matmul(dtype: torch.dtype, input: torch.Tensor, other: torch.Tensor, *, out: Any = None) -> Any:
    return matmul(input.to(dtype), other.to(dtype)) if out is None else None


def _attention(
    dtype: torch.dtype,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    q, k, v = (x.to(dtype) for x in (query, key, value))
    return attention(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _cross_entropy(
    dtype: torch.dtype,
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = IGNORED_TARGET,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    unusual = any(option is not None for option in (weight, size_average, reduce)) or label_smoothing != 0
    if unusual or input.ndim < 2 or target.dtype != torch.int64:
        return None
    if ignore_index != IGNORED_TARGET:
        target = target.masked_fill(target == ignore_index, IGNORED_TARGET)
    losses = cross_entropy((input if input.ndim == 2 else input.movedim(1, -1)).to(dtype), target)
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(dtype, torch.float32))
    return (total if reduction == "sum" else total / (target != IGNORED_TARGET).sum()).to(dtype)


def _layer_norm(
    dtype: torch.dtype,
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return norm(input.to(dtype), weight, bias, eps, True) if len(normalized_shape) == 1 else None


def _rms_norm(
    dtype: torch.dtype,
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
) -> Any:
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps if eps is None else eps
    return norm(input.to(dtype), weight, None, eps, False) if len(normalized_shape) == 1 else None


REPLACEMENTS: dict[object, Callable[..., torch.Tensor | None]] = {
    F.linear: _linear,
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.__matmul__: _matmul,
    F.scaled_dot_product_attention: _attention,
    F.cross_entropy: _cross_entropy,
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
}
