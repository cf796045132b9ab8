"""What effects a graph's nodes have, and which of them share memory."""

import operator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense

from meshfuse.torch.compiler.graph.nodes import arguments_of

aten = torch.ops.aten

_IMPURE_TAGS = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.dynamic_output_shape,
    torch.Tag.data_dependent_output,
}


def is_write(node: fx.Node) -> bool:
    return node.target is aten.copy_.default


def mutates(node: fx.Node) -> bool:
    if node.target is auto_functionalized_v2_dense:
        return True
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_pure(node: fx.Node) -> bool:
    """Whether the op only makes new tensors of its operands' values, so that a fusion may move or drop it.

    Custom ops are not taken at their word, since they may communicate or keep state.
    """
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    if op._schema.is_mutable or any(x.alias_info for x in op._schema.returns) or "as_strided" in op.name():
        return False
    return _IMPURE_TAGS.isdisjoint(op.tags) or is_attention_without_dropout(node)


def is_attention_without_dropout(node: fx.Node) -> bool:
    if not str(node.target).startswith("aten._scaled_dot_product_"):
        return False
    return bool(arguments_of(node).get("dropout_p", 0) == 0)


def written_by(node: fx.Node) -> list[fx.Node]:
    if not mutates(node):
        return []
    op: Any = node.target
    given = arguments_of(node)
    written: list[fx.Node] = []
    for parameter in op._schema.arguments:
        if parameter.alias_info and parameter.alias_info.is_write:
            fx.map_arg(given.get(parameter.name), written.append)
    return written


def plain_writes(graph: fx.Graph) -> list[fx.Node]:
    """Empty if there are also effects that no edge of the graph shows, such as a storage being resized."""
    writes = [node for node in graph.nodes if mutates(node)]
    return writes if all(is_write(x) and x.all_input_nodes[0].op == "placeholder" for x in writes) else []


def is_view(node: fx.Node) -> bool:
    """One of several results counts as a view of the node that has them all."""
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def views_to(node: fx.Node) -> list[fx.Node]:
    """The node that holds its memory, and then each view on the way to it."""
    chain = [node]
    while is_view(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain[::-1]


def base_of(node: fx.Node) -> fx.Node:
    return views_to(node)[0]


def _may_alias(node: fx.Node) -> bool:
    """Whether the node's result may share memory with one of its operands."""
    if node.target in (auto_functionalized_v2, auto_functionalized_v2_dense):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "call_function"
    return node.target.is_view or node.target.namespace not in ("aten", "prims")


def readers_of(node: fx.Node) -> set[fx.Node]:
    """All that use the node's memory, through any views."""
    found: set[fx.Node] = set()
    pending = [node]
    while pending:
        users = pending.pop().users.keys() - found
        found |= users
        pending += filter(_may_alias, users)
    return found
