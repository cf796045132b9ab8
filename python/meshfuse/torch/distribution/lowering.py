"""From the recorded graph to one that the rules can build and `mf.grad` can differentiate."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

import meshfuse.torch.distribution.rules  # noqa: F401
from meshfuse.torch.compiler.rules import RULES
from meshfuse.torch.compiler.tracing.decompositions import decompositions
from meshfuse.torch.compiler.tracing.dropout import dropout_from
from meshfuse.torch.distribution import whole_ops

aten = torch.ops.aten

_OWN: dict[Any, Callable[..., Any]] = {}


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OWN.update(dict.fromkeys(ops, function))
        return function

    return register


# The backend may leave a matmul to PyTorch. Here there is no such choice.
_decomposes(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)(whole_ops.matmul)


@_decomposes(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _add_product(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    if b.ndim == 2 and x.shape == b.shape[1:] and beta == alpha == 1:
        return whole_ops.linear(a, b.t(), x)
    product = whole_ops.matmul(a, b) * alpha
    return product if beta == 0 else product + x * beta


@_decomposes(aten.native_group_norm.default)
def _group_norm(
    x: torch.Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[torch.Tensor, ...]:
    """PyTorch's own decomposition needs `as_strided`."""
    rows = x.reshape(batch, groups, channels // groups * area).to(torch.promote_types(x.dtype, torch.float32))
    y = whole_ops.norm(rows, None, None, eps, True).reshape(batch, channels, area)
    y = y if weight is None else y * weight.unsqueeze(1)
    y = y if bias is None else y + bias.unsqueeze(1)
    variance, mean = torch.var_mean(rows, 2, correction=0)
    return tuple(result.to(x.dtype) for result in (y.reshape(x.shape), mean, (variance + eps).rsqrt()))


# PyTorch's decompositions of the next few have the right values, but not the right derivatives.


@_decomposes(aten.embedding.default)
def _embedding(
    table: torch.Tensor,
    index: torch.Tensor,
    padding: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Any:
    if padding < 0 and not by_frequency:
        return NotImplemented
    rows = aten.embedding(table, index)
    if by_frequency:  # the gradient passes through a term whose value is 0
        counts = torch.zeros_like(table[:, 0]).index_add(
            0, index.flatten(), torch.ones_like(rows[..., 0]).flatten()
        )
        fixed = whole_ops.stop_gradient(rows)
        rows = fixed + (rows - fixed) / counts[index].unsqueeze(-1)
    return torch.where((index == padding).unsqueeze(-1), whole_ops.stop_gradient(rows), rows)


@_decomposes(aten.softplus.default)
def _softplus(x: torch.Tensor, beta: float = 1, threshold: float = 20) -> torch.Tensor:
    """The branch that is not taken must not overflow, since 0 times its slope would be NaN."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    is_linear = wide * beta > threshold
    curved = (wide * beta).masked_fill(is_linear, 0).exp().log1p() / beta
    return torch.where(is_linear, wide, curved).to(x.dtype)


@_decomposes(aten.elu.default)
def _elu(x: torch.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    curved = (wide.masked_fill(wide > 0, 0) * input_scale).expm1() * alpha
    return (torch.where(wide > 0, wide, curved) * scale).to(x.dtype)


@_decomposes(aten.celu.default)
def _celu(x: torch.Tensor, alpha: float = 1) -> Any:
    return _elu(x, alpha, 1, 1 / alpha)


@_decomposes(aten.linalg_vector_norm.default)
def _vector_norm(
    x: torch.Tensor, order: float = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> torch.Tensor:
    """A root has an infinite slope at 0, where a norm's gradient is 0."""
    dtype, dims = dtype or x.dtype, dims or []
    sizes = x.to(torch.promote_types(dtype, torch.float32)).abs()
    if math.isinf(order):
        return (sizes.amax if order > 0 else sizes.amin)(dims, keepdim).to(dtype)
    if order == 0:
        return (sizes != 0).sum(dims, keepdim).to(dtype)
    total = (sizes**order).sum(dims, keepdim)
    return (total.masked_fill(total == 0, 1) ** (1 / order)).masked_fill(total == 0, 0).to(dtype)


def _extreme_at(
    position: Callable[..., torch.Tensor], x: torch.Tensor, dim: int, keepdim: bool = False
) -> Any:
    """Of equal values only the one whose index is returned gets the gradient."""
    index = position(x, dim, keepdim=True)
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


_decomposes(aten.max.dim)(functools.partial(_extreme_at, torch.argmax))
_decomposes(aten.min.dim)(functools.partial(_extreme_at, torch.argmin))

# Random numbers, which are the same under every sharding, but are not eager's.


def _uniform(like: torch.Tensor) -> Any:
    return whole_ops.rand(like.shape, like.device)


def _normal(like: torch.Tensor) -> Any:
    """By Box and Muller's transform."""
    return (-2 * (-_uniform(like)).log1p()).sqrt() * (2 * math.pi * _uniform(like)).cos()


def _below_one(like: torch.Tensor) -> Any:
    return _uniform(like).clamp(max=1 - torch.finfo(like.dtype).eps / 2)  # which rounding must not reach


def _random_factories(of_shape: Any, like: Any, draw: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def fill(result: torch.Tensor) -> torch.Tensor:
        return draw(result).to(result.dtype)

    _decomposes(of_shape)(lambda shape, **options: fill(torch.zeros(shape, **options)))
    _decomposes(like)(lambda x, **options: fill(torch.zeros_like(x, **options)))


_random_factories(aten.rand.default, aten.rand_like.default, _below_one)
_random_factories(aten.randn.default, aten.randn_like.default, _normal)


@_decomposes(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(x: torch.Tensor, p: Any = None, *, generator: Any = None) -> Any:
    return (_uniform(x) < (x if p is None else p)).to(x.dtype) if generator is None else NotImplemented


@_decomposes(aten.uniform.default)
def _uniform_between(x: torch.Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    return (low + _below_one(x) * (high - low)).to(x.dtype) if generator is None else NotImplemented


@_decomposes(aten.normal_functional.default)
def _normal_around(x: torch.Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    return (mean + _normal(x) * std).to(x.dtype) if generator is None else NotImplemented


_decomposes(aten.native_dropout.default)(functools.partial(dropout_from, _uniform))

# Memory that is written later. A fusion has no strides.
_decomposes(aten.empty.memory_format)(
    lambda shape, memory_format=None, **options: torch.zeros(shape, **options)
)
_decomposes(aten.empty_strided.default, aten.empty_permuted.default)(
    lambda shape, layout, **options: torch.zeros(shape, **options)
)
_decomposes(aten.empty_like.default)(torch.zeros_like)

_ALSO = [
    aten._native_batch_norm_legit,
    aten.native_batch_norm,
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
]


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    """What the backend keeps whole for PyTorch to run is decomposed too, and what has a rule never is."""
    table = {**core_aten_decompositions(), **get_decompositions(_ALSO), **decompositions()}
    return {op: rule for op, rule in table.items() if op not in RULES} | _OWN


def lower(recorded: fx.Graph, inputs: Sequence[torch.Tensor], fake_mode: FakeTensorMode) -> fx.GraphModule:
    """The only writes that are left are a `copy_` to each input that the code changes."""
    interpreter = fx.Interpreter(torch.nn.Module(), graph=recorded)
    interpreter.extra_traceback = False
    functional = torch.func.functionalize(lambda *tensors: interpreter.run(*tensors))
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast(), preserve_node_meta():
        return make_fx(functional, _table())(*inputs)
