"""The workloads as a JAX user writes them, accumulating in f32 as the others do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Outputs = tuple[Array, ...]


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32)


def bias_gelu(x: Array, bias: Array) -> Outputs:
    return (jax.nn.gelu(_wide(x + bias), approximate=False).astype(x.dtype),)


def swiglu(x: Array) -> Outputs:
    gate, up = jnp.split(x, 2, -1)
    return (jax.nn.silu(_wide(gate)).astype(x.dtype) * up,)


def rope(q: Array, cosines: Array, sines: Array) -> Outputs:
    low, high = jnp.split(q, 2, -1)
    return (q * cosines + jnp.concatenate([-high, low], -1) * sines,)


def adamw(weight: Array, gradient: Array, momentum: Array, variance: Array) -> Outputs:
    g = _wide(gradient)
    momentum = 0.9 * momentum + 0.1 * g
    variance = 0.999 * variance + 0.001 * (g * g)
    return weight - 0.001 * (momentum / (jnp.sqrt(variance) + 1e-8) + 0.01 * weight), momentum, variance


def transpose(x: Array) -> Outputs:
    return (x.T,)


def quantize_fp8(x: Array) -> Outputs:
    blocks = _wide(x).reshape(len(x), -1, 128)
    scales = jnp.maximum(jnp.abs(blocks).max(-1, keepdims=True), 1e-4) / 448
    return jnp.clip(blocks / scales, -448, 448).astype(jnp.float8_e4m3fn).reshape(x.shape), scales


def residual_rms_norm(x: Array, residual: Array, weight: Array) -> Outputs:
    stream = x + residual
    inverse_rms = jax.lax.rsqrt(jnp.square(_wide(stream)).mean(-1, keepdims=True) + 1e-6)
    return stream, (stream * inverse_rms * weight).astype(x.dtype)


def softmax(x: Array) -> Outputs:
    return (jax.nn.softmax(_wide(x)).astype(x.dtype),)


def cross_entropy(logits: Array, labels: Array) -> Outputs:
    picked = jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]
    return (jax.nn.logsumexp(_wide(logits), -1) - picked,)


def rms_norm_backward(x: Array, dy: Array, weight: Array, inverse_rms: Array) -> Outputs:
    normalized, dnormalized = _wide(x) * inverse_rms, _wide(dy) * weight
    projection = (dnormalized * normalized).mean(-1, keepdims=True)
    return ((dnormalized - normalized * projection) * inverse_rms).astype(x.dtype), (
        _wide(dy) * normalized
    ).sum(0)


def bias_gradient(dy: Array) -> Outputs:
    return (_wide(dy).sum(0).astype(dy.dtype),)


def gradient_norm(gradient: Array) -> Outputs:
    return (jnp.sqrt((gradient * gradient).sum()),)


def function_of(workload: str) -> Callable[..., Outputs]:
    return jax.jit(globals()[workload])
