"""The nodes of a traced graph, each of which has fake tensors that stand for its results."""

from typing import Any, TypeGuard

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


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


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Those that the call gives, by the names in the op's schema."""
    op: Any = node.target
    return dict(zip((x.name for x in op._schema.arguments), node.args, strict=False)) | dict(node.kwargs)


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
    x, y = a.meta["val"], b.meta["val"]
    if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
        return False
    return (x.dtype, x.device, x.ndim) == (y.dtype, y.device, y.ndim) and bool(
        statically_known_true(sym_eq((*x.shape, *x.stride()), (*y.shape, *y.stride())))
    )
