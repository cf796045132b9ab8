"""Collectives as ops that return a finished tensor, each with its rule and its meaning in PyTorch.

A rule sees one rank's tensors, as all rules do. It says which whole tensor those are the pieces of, and how
that should lie afterwards. The planner then finds the collective between the two.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import meshfuse as mf
from meshfuse.torch.compiler.collectives.ranks import group_named
from meshfuse.torch.compiler.rules.registry import Kind, Result, UnsupportedError, rule

# A reduction over the ranks takes a kernel on each side of its collective. Small tensors, such as the maxima
# of a softmax's rows, are gathered instead, and whichever kernel reads the result compares them.
_MOST_UNROLLED_RANKS, _MOST_GATHERED_ELEMENTS = 16, 2**18

functional = torch.ops._c10d_functional
Function = TypeVar("Function", bound=Callable[..., torch.Tensor])


def _in_pytorch(name: str, schema: str) -> Callable[[Function], Function]:
    def define(function: Function) -> Function:
        torch.library.define(f"meshfuse::{name}", schema)
        torch.library.impl(f"meshfuse::{name}", "CompositeImplicitAutograd", function)
        return function

    return define


def _moved(x: torch.Tensor, size: int, cut_dim: int, joined_dim: int) -> torch.Tensor:
    return x if cut_dim == joined_dim else torch.cat(x.tensor_split(size, cut_dim), joined_dim)


@_in_pytorch("all_gather", "(Tensor x, int dim, int size, str group) -> Tensor")
def _all_gather(x: torch.Tensor, dim: int, size: int, group: str) -> torch.Tensor:
    return _moved(functional.wait_tensor(functional.all_gather_into_tensor(x, size, group)), size, 0, dim)


@_in_pytorch("reduce_scatter", "(Tensor x, str op, int dim, int size, str group) -> Tensor")
def _reduce_scatter(x: torch.Tensor, op: str, dim: int, size: int, group: str) -> Any:
    return functional.wait_tensor(functional.reduce_scatter_tensor(_moved(x, size, dim, 0), op, size, group))


@_in_pytorch("all_reduce", "(Tensor x, str op, int size, str group) -> Tensor")
def _all_reduce(x: torch.Tensor, op: str, size: int, group: str) -> Any:
    return functional.wait_tensor(functional.all_reduce(x, op, group))


@_in_pytorch("all_to_all", "(Tensor x, int joined_dim, int cut_dim, int size, str group) -> Tensor")
def _all_to_all(x: torch.Tensor, joined_dim: int, cut_dim: int, size: int, group: str) -> torch.Tensor:
    sent = _moved(x, size, cut_dim, 0).contiguous()
    rows = [len(sent) // size] * size
    received = functional.wait_tensor(functional.all_to_all_single(sent, rows, rows, group))
    return _moved(received, size, 0, joined_dim)


@_in_pytorch("own_chunk", "(Tensor(a) x, int dim, int size, str group) -> Tensor(a)")
def _own_chunk(x: torch.Tensor, dim: int, size: int, group: str) -> torch.Tensor:
    return x.tensor_split(size, dim)[group_named(group).rank()]


ALL_GATHER = torch.ops.meshfuse.all_gather.default
REDUCE_SCATTER = torch.ops.meshfuse.reduce_scatter.default
ALL_REDUCE = torch.ops.meshfuse.all_reduce.default
ALL_TO_ALL = torch.ops.meshfuse.all_to_all.default
OWN_CHUNK = torch.ops.meshfuse.own_chunk.default  # which moves nothing
COLLECTIVES = (ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, ALL_TO_ALL)
REDUCTIONS = ("sum", "avg", "max", "min")


def _cut(result: Result, x: mf.Tensor, dim: int) -> list[mf.MeshAxis | None]:
    return [result.ranks if d == dim else None for d in range(x.rank)]


def _extremum(result: Result, x: mf.Tensor, op: str, size: int) -> mf.Tensor:
    slot = mf.unsqueeze(x, 0)
    slots = mf.from_local(slot, _cut(result, slot, 0))
    if size > _MOST_UNROLLED_RANKS or math.prod(n.evaluate() for n in slots.shape) > _MOST_GATHERED_ELEMENTS:
        return (mf.amax if op == "max" else mf.amin)(slots, 0)
    gathered = mf.reshard(slots, [])
    each = [mf.squeeze(mf.slice(gathered, 0, rank, rank + 1), 0) for rank in range(size)]
    return functools.reduce(mf.maximum if op == "max" else mf.minimum, each)


def _reduced(
    result: Result, x: mf.Tensor, op: str, size: int, place: Callable[[mf.Tensor], mf.Tensor]
) -> mf.Tensor:
    """Combines the ranks' `x`. `place` gives this rank's part of the outcome."""
    if x.dtype == mf.DType.Bool or (mf.is_floating(x.dtype) and mf.size_of(x.dtype) == 1):
        raise UnsupportedError("it reduces bools or fp8")
    if op in ("max", "min"):
        return place(_extremum(result, x, op, size))
    if op == "avg" and (x.dtype == mf.DType.F16 or not mf.is_floating(x.dtype)):
        raise UnsupportedError("it averages integers, or f16 whose sum could overflow")
    assert result.ranks is not None
    total = place(mf.from_local(x, [], partial=[result.ranks]))
    return total / size if op == "avg" else total


@rule(ALL_GATHER)
def all_gather(result: Result, x: mf.Tensor, dim: int, size: int, group: str) -> mf.Tensor:
    return mf.reshard(mf.from_local(x, _cut(result, x, dim)), [])


@rule(REDUCE_SCATTER)
def reduce_scatter(result: Result, x: mf.Tensor, op: str, dim: int, size: int, group: str) -> mf.Tensor:
    return _reduced(result, x, op, size, lambda whole: mf.to_local(whole, _cut(result, x, dim)))


@rule(ALL_REDUCE)
def all_reduce(result: Result, x: mf.Tensor, op: str, size: int, group: str) -> mf.Tensor:
    return _reduced(result, x, op, size, lambda whole: mf.reshard(whole, []))


@rule(ALL_TO_ALL)
def all_to_all(
    result: Result, x: mf.Tensor, joined_dim: int, cut_dim: int, size: int, group: str
) -> mf.Tensor:
    if joined_dim == cut_dim:  # the senders then need a dim of their own
        x, cut_dim = mf.unsqueeze(x, joined_dim), cut_dim + 1
    whole = mf.from_local(x, _cut(result, x, joined_dim))
    return mf.reshape(mf.to_local(whole, _cut(result, x, cut_dim)), result.shape)


@rule(OWN_CHUNK, kind=Kind.VIEW)
def own_chunk(result: Result, x: mf.Tensor, dim: int, size: int, group: str) -> mf.Tensor:
    return mf.to_local(x, _cut(result, x, dim))
