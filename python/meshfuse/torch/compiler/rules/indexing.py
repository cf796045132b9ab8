from collections.abc import Sequence
from typing import Any

import torch

import meshfuse as mf
from meshfuse.torch.compiler.rules.registry import Extent, Operand, Result, UnsupportedError, rule

aten = torch.ops.aten


@rule(aten.index_select.default)
def index_select(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor) -> mf.Tensor:
    return mf.index_select(x, dim, index)


@rule(aten.gather.default)
def gather(
    result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, *, sparse_grad: bool = False
) -> mf.Tensor:
    if any(extent.constant == 0 for extent in result.shape):  # PyTorch then takes any dtype and rank of index
        return result.fusion.full(result.dtype, result.shape, 0)
    return mf.gather(x, dim, index)


@rule(aten.embedding.default)
def embedding(result: Result, table: mf.Tensor, index: mf.Tensor, *for_backward: Any) -> mf.Tensor:
    return mf.reshape(mf.index_select(table, 0, _flat(index)), result.shape)


def _count(shape: Sequence[Extent]) -> Extent:
    count: Extent = 1
    for extent in shape:
        count *= extent
    return count


def _flat(x: mf.Tensor) -> mf.Tensor:
    return mf.reshape(x, [_count(x.shape)])


def _check_adding(result: Result) -> None:
    result.refuse_fp8()
    if torch.are_deterministic_algorithms_enabled():
        raise UnsupportedError("its atomic adds are not deterministic")


def _check_replacing() -> None:
    if torch.are_deterministic_algorithms_enabled():
        raise UnsupportedError("which of two writes to one place wins is not deterministic")


def _add_at(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, source: mf.Tensor) -> mf.Tensor:
    _check_adding(result)
    return mf.index_add(x, dim, index, source)


@rule(aten.index_copy.default)
def index_copy(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, source: mf.Tensor) -> mf.Tensor:
    _check_replacing()
    return mf.index_copy(x, dim, index, source)


@rule(aten.index_add.default)
def index_add(
    result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, source: mf.Tensor, *, alpha: Operand = 1
) -> mf.Tensor:
    return _add_at(result, result.wide(x), dim, index, result.wide(result.wide(source) * alpha))


class _AdvancedIndex:
    """`x[indices]` as a lookup along one dim of a table, in which the indexed dims of `x` are merged.

    For `x[:, i, j]` of [2, 3, 4, 5] the table is [2, 12, 5], `dim` is 1 and `rows` is `4 * i + j`. Indexed dims
    that are not adjacent are first moved to the front, which is also where the result has them.
    """

    def __init__(self, x: mf.Tensor, indices: Sequence[mf.Tensor | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not given or any(index.dtype in (mf.DType.Bool, mf.DType.U8) for index in given.values()):
            raise UnsupportedError("the index is a mask")
        others = [dim for dim in range(x.rank) if dim not in given]
        self.dim = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*others[: self.dim], *given, *others[self.dim :]]
        self.before = [x.shape[dim] for dim in others[: self.dim]]
        self.after = [x.shape[dim] for dim in others[self.dim :]]
        merged = _count([x.shape[dim] for dim in given])
        self.table = mf.reshape(mf.permute(x, self.order), [*self.before, merged, *self.after])

        (_, first), *rest = wrapped = [(dim, _wrap(index, x.shape[dim])) for dim, index in given.items()]
        rows = first
        for dim, index in rest:
            rows = rows * x.shape[dim] + index
        # An index past its own dim could still land in the table, and go unreported.
        for dim, index in wrapped if rest else []:
            rows = mf.where((index >= 0) & (index < x.shape[dim]), rows, -1)
        self.rows = rows


def _wrap(index: mf.Tensor, extent: mf.Size) -> mf.Tensor:
    index = mf.cast(index, mf.DType.I64)
    return mf.where(index < 0, index + extent, index)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@rule(aten.index.Tensor)
def index(result: Result, x: mf.Tensor, indices: Sequence[mf.Tensor | None]) -> mf.Tensor:
    at = _AdvancedIndex(x, indices)
    return mf.reshape(mf.index_select(at.table, at.dim, _flat(at.rows)), result.shape)


@rule(aten.index_put.default)
def index_put(
    result: Result,
    x: mf.Tensor,
    indices: Sequence[mf.Tensor | None],
    values: mf.Tensor,
    accumulate: bool = False,
) -> mf.Tensor:
    at = _AdvancedIndex(x, indices)
    shape = [*at.before, *at.rows.shape, *at.after]
    values = mf.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    values = mf.cast(mf.expand(values, shape), x.dtype)
    rows = mf.reshape(values, [*at.before, _count(at.rows.shape), *at.after])
    table = (_add_at if accumulate else index_copy)(result, at.table, at.dim, _flat(at.rows), rows)
    return mf.permute(mf.reshape(table, [x.shape[dim] for dim in at.order]), _inverse(at.order))


def _is_empty(x: mf.Tensor) -> bool:
    return any(extent.constant == 0 for extent in x.shape)


@rule(aten.scatter.src)
def scatter(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, source: mf.Tensor) -> mf.Tensor:
    _check_replacing()
    return x if _is_empty(index) else mf.scatter(x, dim, index, source)


@rule(aten.scatter_add.default)
def scatter_add(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, source: Operand) -> mf.Tensor:
    _check_adding(result)
    return x if _is_empty(index) else mf.scatter_add(x, dim, index, source)


@rule(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_reduce(
    result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, source: Operand, *, reduce: str
) -> mf.Tensor:
    if reduce != "add":
        raise UnsupportedError("it multiplies elements, and meshfuse only adds to them or replaces them")
    return scatter_add(result, x, dim, index, source)


@rule(aten.scatter.value)
def scatter_value(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, value: Operand) -> mf.Tensor:
    if _is_empty(index):
        return x
    one_in_each_row = [mf.Size(1) if d == dim % x.rank else n for d, n in enumerate(x.shape)]
    if (
        x.rank == 0
        or index.rank != x.rank
        or any((a - b).constant != 0 for a, b in zip(index.shape, one_in_each_row, strict=True))
    ):
        return mf.scatter(x, dim, index, result.element(value))
    # As in the gradient of a loss. A comparison fuses with its neighbours, where a scatter is a kernel.
    places = result.fusion.arange(mf.DType.I64, x.shape[dim])
    places = mf.reshape(places, [x.shape[dim], *[1] * (x.rank - 1 - dim % x.rank)])
    # Looking the index up changes nothing, but reports one that is out of range.
    checked = mf.gather(mf.expand(places, x.shape), dim, index)
    return mf.where(mf.eq(places, checked), result.fusion.full(x.dtype, [], result.element(value)), x)
