from collections.abc import Sequence
from typing import Any

import torch

import meshfuse as mf
from meshfuse.torch.compiler.rules.registry import (
    Extent,
    Operand,
    Result,
    UnsupportedError,
    element_count,
    rule,
)

aten = torch.ops.aten


@rule(aten.index_select.default)
def index_select(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor) -> mf.Tensor:
    return mf.index_select(x, dim, index)


@rule(aten.gather.default)
def gather(
    result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, *, sparse_grad: bool = False
) -> mf.Tensor:
    if _is_empty(index):  # PyTorch then takes any dtype and rank of index
        return result.fusion.full(result.dtype, result.shape, 0)
    return mf.gather(x, dim, index)


@rule(aten.embedding.default)
def embedding(result: Result, table: mf.Tensor, index: mf.Tensor, *for_backward: Any) -> mf.Tensor:
    return mf.reshape(mf.index_select(table, 0, _flat(index)), result.shape)


def _reshaped(x: mf.Tensor, shape: Sequence[Extent]) -> mf.Tensor:
    """A write is done in place through one reshape, but not through two."""
    return x if len(shape) == x.rank else mf.reshape(x, shape)


def _flat(x: mf.Tensor) -> mf.Tensor:
    return mf.reshape(x, [element_count(x.shape)])


def _is_empty(x: mf.Tensor) -> bool:
    return any(extent.constant == 0 for extent in x.shape)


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


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, value: Operand) -> mf.Tensor:
    """All writes to one place are of the same value, so it does not matter which wins."""
    table = _reshaped(x, x.shape or [1])
    places = _wrap(_flat(index), table.shape[dim])
    shape = [places.shape[0] if d == dim % table.rank else n for d, n in enumerate(table.shape)]
    values = mf.expand(result.cast(result.tensor(value)), shape)
    return _reshaped(mf.index_copy(table, dim, places, values), x.shape)


@rule(aten.index_add.default)
def index_add(
    result: Result, x: mf.Tensor, dim: int, index: mf.Tensor, source: mf.Tensor, *, alpha: Operand = 1
) -> mf.Tensor:
    return _add_at(result, result.wide(x), dim, index, result.wide(result.wide(source) * alpha))


class _AdvancedIndex:
    """`x[indices]` as a lookup along one dim of a reshape of `x`, which can be written in place.

    For `x[:, i, :, j]` of [2, 3, 4, 5] the table is [2, 60], and `rows` is `20 * i + 5 * arange(4) + j`. With
    7 indices the lookup has the `shape` [2, 7, 4]. `order` then moves the 7 to the front, where PyTorch puts
    it if the indexed dims are not adjacent.
    """

    def __init__(self, fusion: mf.Fusion, x: mf.Tensor, indices: Sequence[mf.Tensor | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not given or any(index.dtype in (mf.DType.Bool, mf.DType.U8) for index in given.values()):
            raise UnsupportedError("the index is a mask")
        self.dim, end = min(given), max(given) + 1
        before, after = x.shape[: self.dim], x.shape[end:]
        self.table = _reshaped(x, [*before, element_count(x.shape[self.dim : end]), *after])

        between = [dim for dim in range(self.dim, end) if dim not in given]
        places = {
            dim: mf.reshape(_wrap(index, x.shape[dim]), [*index.shape, *[1] * len(between)])
            for dim, index in given.items()
        }
        for i, dim in enumerate(between, 1):
            every = fusion.arange(mf.DType.I64, x.shape[dim])
            places[dim] = mf.reshape(every, [x.shape[dim], *[1] * (len(between) - i)])
        rows = places[self.dim]
        for dim in range(self.dim + 1, end):
            rows = rows * x.shape[dim] + places[dim]
        # An index past its own dim could still land in the table, and go unreported.
        for dim in given if len(given) > 1 else []:
            rows = mf.where((places[dim] >= 0) & (places[dim] < x.shape[dim]), rows, -1)
        self.rows = _flat(rows)
        self.shape = [*before, *rows.shape, *after]
        self.flat_shape = [*before, *self.rows.shape, *after]
        first = range(self.dim, self.dim + rows.rank - len(between)) if between else range(0)
        self.order = [*first, *(dim for dim in range(len(self.shape)) if dim not in first)]


def _wrap(index: mf.Tensor, extent: mf.Size) -> mf.Tensor:
    index = mf.cast(index, mf.DType.I64)
    return mf.where(index < 0, index + extent, index)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@rule(aten.index.Tensor)
def index(result: Result, x: mf.Tensor, indices: Sequence[mf.Tensor | None]) -> mf.Tensor:
    at = _AdvancedIndex(result.fusion, x, indices)
    return mf.permute(mf.reshape(mf.index_select(at.table, at.dim, at.rows), at.shape), at.order)


@rule(aten.index_put.default)
def index_put(
    result: Result,
    x: mf.Tensor,
    indices: Sequence[mf.Tensor | None],
    values: mf.Tensor,
    accumulate: bool = False,
) -> mf.Tensor:
    at = _AdvancedIndex(result.fusion, x, indices)
    values = mf.reshape(values, values.shape[max(values.rank - len(at.shape), 0) :])
    values = mf.permute(mf.expand(values, [at.shape[dim] for dim in at.order]), _inverse(at.order))
    rows = mf.reshape(mf.cast(values, x.dtype), at.flat_shape)
    table = (_add_at if accumulate else index_copy)(result, at.table, at.dim, at.rows, rows)
    return _reshaped(table, x.shape)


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
