"""Lets the experts of a mixture add their rows to one tensor, in place.

Each expert is a fusion of its own, since its sizes depend on data. It would else copy the whole total before
it adds to it, and in bf16 widen and round it too. So the total stays in f32 until the last has added to it:

    y1 = y0.index_add(0, i, a)              total = y0.float().index_add(0, i, a.float())
    y2 = y1.index_add(0, j, b)      ->      total.copy_(total.index_add(0, j, b.float()))
                                            y2 = total.to(y0.dtype)

In the backward pass each expert adds its rows to zeros, and the results are summed. That becomes a chain too.
"""

from typing import Any

import torch
from torch import fx

from meshfuse.torch.compiler.graph.effects import mutates
from meshfuse.torch.compiler.graph.nodes import add_call, is_zeros, lie_alike
from meshfuse.torch.compiler.graph.sizes import extents_from_data
from meshfuse.torch.compiler.graph.traversal import chains_among

aten = torch.ops.aten

_MARK = "meshfuse_running_total"


def is_running_total(node: fx.Node) -> bool:
    """Such a node ends its fusion, so that the next one finds it in memory and may overwrite it."""
    return _MARK in node.meta


def keep_running_totals(graph: fx.Graph) -> None:
    if torch.are_deterministic_algorithms_enabled():
        return  # no fusion would take the adds
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        _add_rows_directly(_add_before_squeezing(node))
    adds = filter(_adds_rows, graph.nodes)
    for chain in chains_among(adds, lambda chain, node: node.args.count(chain[-1]) == 1):
        _add_in_place(graph, chain)


def _adds_rows(node: fx.Node) -> bool:
    """Whether it adds to a tensor of a known size, at indices whose count depends on data."""
    accumulates = node.target is aten.index_put.default and node.args[3:] == (True,)
    if not (accumulates or node.target is aten.index_add.default) or extents_from_data(node):
        return False
    total, *others = [x.meta["val"] for x in node.all_input_nodes]
    return (
        total.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        and node.meta["val"].is_contiguous()
        and all(isinstance(x, torch.Tensor) and x.dtype not in (torch.bool, torch.uint8) for x in others)
        and any(map(extents_from_data, node.all_input_nodes))
    )


def _add_before_squeezing(add: fx.Node) -> fx.Node:
    """The gradient of `weights[token, slot, None]` has a dim of 1, which is dropped before each sum."""
    views = add.all_input_nodes
    if (
        add.kwargs
        or [x.target for x in views] != [aten.squeeze.dims] * 2
        or views[0].args[1] != views[1].args[1]
    ):
        return add
    a, b = (x.all_input_nodes[0] for x in views)
    if not (lie_alike(a, b) and _adds_rows(max(a, b)) and all(len(x.users) == 1 for x in views)):
        return add
    with add.graph.inserting_before(add):
        early = add_call(add, aten.add.Tensor, a, b)
    add.target, add.args = aten.squeeze.dims, (early, views[0].args[1])
    for view in views:
        add.graph.erase_node(view)
    return early


def _add_rows_directly(add: fx.Node) -> None:
    """`x + zeros.index_add(...)` becomes `x.index_add(...)`."""
    if add.kwargs or len(add.all_input_nodes) != 2 or not all(lie_alike(x, add) for x in add.all_input_nodes):
        return
    x, rows = sorted(add.all_input_nodes)  # by their place in the graph
    if not (_adds_rows(rows) and len(rows.users) == 1 and is_zeros(rows.all_input_nodes[0])):
        return
    if not any(mutates(node) and rows < node < add for node in add.graph.nodes):
        add.target, add.args, add.kwargs = rows.target, (x, *rows.args[1:]), rows.kwargs
        add.graph.erase_node(rows)


def _add_in_place(graph: fx.Graph, chain: list[fx.Node]) -> None:
    dtype = chain[0].meta["val"].dtype
    wide = torch.promote_types(dtype, torch.float32)
    total = None
    for node in chain:
        rows = 3 if node.target is aten.index_add.default else 2
        with graph.inserting_before(node):
            arguments: list[Any] = list(node.args)
            arguments[0] = total or _cast(node, arguments[0], wide)
            arguments[rows] = _cast(node, arguments[rows], wide)
            added = add_call(node, node.target, *arguments, **node.kwargs)
            total = added if total is None else add_call(node, aten.copy_.default, total, added)
            total.meta[_MARK] = True
            if node is chain[-1]:
                node.replace_all_uses_with(_cast(node, total, dtype))
    for node in reversed(chain):
        graph.erase_node(node)


def _cast(origin: fx.Node, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    return x if x.meta["val"].dtype == dtype else add_call(origin, aten._to_copy.default, x, dtype=dtype)
