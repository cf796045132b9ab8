"""How the whole ops are built from meshfuse's. Importing this adds them to the backend's rules."""

import math
from collections.abc import Sequence

import meshfuse as mf
from meshfuse.torch.compiler.rules.registry import Result, constant, rule
from meshfuse.torch.compiler.tracing.dropout import scale_of_kept
from meshfuse.torch.distribution import whole_ops
from meshfuse.torch.function import rand

rule(whole_ops.linear)(lambda result, x, weight, bias: mf.linear(x, weight, bias))
rule(whole_ops.matmul)(lambda result, a, b: mf.matmul(a, b))
rule(whole_ops.cross_entropy)(lambda result, logits, target: mf.cross_entropy(logits, target))
rule(whole_ops.stop_gradient)(lambda result, x: mf.detach(x))
rule(whole_ops.rand)(lambda result, shape, device: rand(result.shape))


@rule(whole_ops.straight_through)
def straight_through(result: Result, x: mf.Tensor, old: mf.Tensor) -> mf.Tensor:
    zeros = old - mf.detach(old)  # but NaN where `old` is not finite
    return mf.detach(x) + mf.where(mf.isnan(zeros), 0, zeros)


@rule(whole_ops.norm)
def norm(
    result: Result, x: mf.Tensor, weight: mf.Tensor | None, bias: mf.Tensor | None, eps: float, centred: bool
) -> mf.Tensor:
    return mf.layer_norm(x, weight, bias, eps) if centred else mf.rms_norm(x, weight, eps)


def _extents(shape: Sequence[mf.Size]) -> list[int]:
    return [constant(n, "extent") for n in shape]


@rule(whole_ops.attention)
def attention(
    result: Result,
    q: mf.Tensor,
    k: mf.Tensor,
    v: mf.Tensor,
    mask: mf.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> mf.Tensor:
    outer = _extents(result.shape[:-2])
    *batch, heads = outer or [1]

    def with_heads(x: mf.Tensor, count: int) -> mf.Tensor:
        """As [batch..., count, length, width], by broadcasting, or else by repeating each head."""
        own = _extents(x.shape)[-3] if x.rank > 2 else 1
        x = mf.expand(x, [*batch, own, *x.shape[-2:]])
        if own == count:
            return x
        copies = mf.expand(mf.unsqueeze(x, -3), [*batch, own, count // own, *x.shape[-2:]])
        return mf.reshape(copies, [*batch, count, *x.shape[-2:]])

    if mask is not None or dropout != 0:
        q, k, v = (with_heads(x, heads) for x in (q, k, v))
        return mf.reshape(_spelled_out(result, q, k, v, mask, dropout, causal, scale), result.shape)
    key_heads = math.lcm(*(_extents(x.shape)[-3] if x.rank > 2 else 1 for x in (k, v)))
    q, k, v = (
        mf.reshape(with_heads(x, count), [math.prod(batch), count, *x.shape[-2:]])
        for x, count in [(q, heads), (k, key_heads), (v, key_heads)]
    )
    return mf.reshape(mf.attention(q, k, v, causal, scale), result.shape)


def _spelled_out(
    result: Result,
    q: mf.Tensor,
    k: mf.Tensor,
    v: mf.Tensor,
    mask: mf.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> mf.Tensor:
    """The fused step has no mask and no dropout."""
    scale = 1 / math.sqrt(_extents(q.shape)[-1]) if scale is None else scale
    scores = mf.matmul(q, mf.transpose(k, -1, -2), result.wide(0).dtype) * scale
    if mask is not None and mask.dtype == mf.DType.Bool:
        mask = mf.where(mask, 0.0, -math.inf)
    if causal:
        queries, keys = (result.fusion.arange(mf.DType.I64, n) for n in scores.shape[-2:])
        mask = mf.where(mf.unsqueeze(queries, 1) >= keys, 0.0 if mask is None else mask, -math.inf)
    if mask is None:
        weights = mf.softmax(scores, -1)
    else:  # a query that may see no key gives zeros, and must not put NaN in the gradients either
        is_blind = mf.eq(mf.amax(mask, -1, keepdim=True), -math.inf)
        weights = mf.where(is_blind, 0, mf.softmax(scores + mf.where(is_blind, 0, mask), -1))
    if dropout != 0:
        weights = mf.where(rand(weights.shape) >= dropout, weights * scale_of_kept(dropout), 0)
    return mf.matmul(mf.cast(weights, v.dtype), v)
