"""The nodes of a traced graph, each of which has fake tensors that stand for its results."""

import operator
from typing import Any, TypeGuard

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten


def is_strided(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor with a shape and strides: neither sparse nor nested."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def first_after_inputs(graph: fx.Graph) -> fx.Node:
    node: fx.Node = next(x for x in graph.nodes if x.op != "placeholder")
    return node


def results_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that stand for a node's results."""
    value = node.meta.get("val")
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, torch.Tensor)]


def used_results(node: fx.Node) -> dict[int | None, Any]:
    """The traced results that the graph reads, by position. That of an op's only result is None."""
    value = node.meta.get("val")
    if not isinstance(value, list | tuple):
        return {} if value is None else {None: value}
    positions: list[Any] = [x.args[1] for x in node.users if x.target is operator.getitem]
    return {i: value[i] for i in sorted(positions) if not isinstance(value[i], torch.SymInt)}


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Those that the call gives, by the names in the op's schema."""
    op: Any = node.target
    return dict(zip((x.name for x in op._schema.arguments), node.args, strict=False)) | dict(node.kwargs)


def is_zeros(node: fx.Node) -> bool:
    return node.target in (aten.full.default, aten.full_like.default) and bool(node.args[1] == 0)


def add_call(origin: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node where the graph is inserting. It comes from the same line of the model as `origin`."""
    node = origin.graph.call_function(op, args, kwargs)
    values: Any = fx.map_arg(args, lambda x: x.meta["val"])
    like = origin.meta["val"]
    with like.fake_mode, torch.autocast(like.device.type, enabled=False):
        node.meta = origin.meta | {"val": op(*values, **kwargs)}
    return node


def lie_alike(a: fx.Node, b: fx.Node) -> bool:
    """Whether they are tensors of one dtype, device, shape and strides."""
    return _have_one_layout(a.meta["val"], b.meta["val"], every_stride=True)


def are_one_place(x: Any, y: Any, *, every_stride: bool = False) -> bool:
    """Whether they are tensors with their elements at the same offsets.

    The stride of a dim of extent 1 moves no element, but PyTorch's ops choose their results' layouts by it.
    So where one tensor is to be read in place of the other, `every_stride` must agree.
    """
    return _have_one_layout(x, y, every_stride) and statically_known_true(
        x.storage_offset() == y.storage_offset()
    )


def _have_one_layout(x: object, y: object, every_stride: bool) -> bool:
    if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
        return False
    if (x.dtype, x.device, x.ndim) != (y.dtype, y.device, y.ndim):
        return False
    dims = [dim for dim in range(x.ndim) if every_stride or not statically_known_true(x.shape[dim] == 1)]
    first, second = ((*z.shape, *map(z.stride, dims)) for z in (x, y))
    return statically_known_true(sym_eq(first, second))
