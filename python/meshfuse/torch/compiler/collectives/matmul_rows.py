"""Gives a matmul beside a collective the dims that PyTorch has flattened away.

Gathered along `seq`, the rows of [batch, seq, hidden] arrive ordered by sender. A matmul of three dims takes
them in that order, and can start on one sender's while the next are on their way. One of two dims would
have to wait for a copy of them all. So the flattening moves to the matmul's other side:

    mm(gathered.view(-1, k), w)                  ->   linear(gathered, w.t()).view(-1, n)
    reduce_scatter(mm(x, w).view(batch, seq, n)) ->   reduce_scatter(linear(x.view(batch, seq, k), w.t()))
"""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from meshfuse.torch.compiler.collectives import ops
from meshfuse.torch.compiler.graph.nodes import add_call

aten = torch.ops.aten


def unflatten_matmul_rows(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is ops.REDUCE_SCATTER and _interleaves_rows(node, node.args[2]):
            _unflatten_before(node)
    for node in list(graph.nodes):
        if node.target is ops.ALL_GATHER and _interleaves_rows(node, node.args[1]):
            _unflatten_after(node)


def _unflatten_before(scatter: fx.Node) -> None:
    chain = [scatter.all_input_nodes[0]]
    while _keeps_elements_in_order(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    matmul = chain[-1]
    view = next((x for x in chain if x.target is aten.view.default), None)
    if view is None or not _is_plain_matmul(matmul) or any(len(x.users) > 1 for x in chain):
        return
    rows: Any = matmul.args[-2]
    sizes: Any = view.args[1]
    if not statically_known_true(_shape(view)[-1] == _shape(matmul)[-1]):
        return
    with scatter.graph.inserting_before(view):
        unflattened = add_call(matmul, aten.view.default, rows, [*sizes[:-1], _shape(rows)[-1]])
        view.replace_all_uses_with(_linear(matmul, unflattened))
    for unused in chain[chain.index(view) :]:
        scatter.graph.erase_node(unused)


def _unflatten_after(gather: fx.Node) -> None:
    for view in _views_of(gather):
        if not statically_known_true(_shape(view)[-1] == _shape(gather)[-1]):
            continue
        for matmul in [x for x in view.users if _is_plain_matmul(x) and x.args[-2] is view]:
            # PyTorch wants an output's rows in order, and a copy of the operand serves all its matmuls.
            if any(user.op == "output" for x in _views_of(matmul) for user in x.users):
                continue
            with gather.graph.inserting_before(matmul):
                product = _linear(matmul, gather)
                matmul.replace_all_uses_with(
                    add_call(matmul, aten.view.default, product, [-1, _shape(matmul)[-1]])
                )
            gather.graph.erase_node(matmul)


def _interleaves_rows(collective: fx.Node, dim: Any) -> bool:
    shape = _shape(collective)
    return dim + 1 < len(shape) and not statically_known_true(math.prod(shape[:dim]) == 1)


def _is_plain_matmul(node: fx.Node) -> bool:
    """With weights of a constant shape, and at most a bias."""
    has_bias = node.target is aten.addmm.default and not node.kwargs and len(_shape(node.args[0])) == 1
    is_plain = has_bias or node.target is aten.mm.default
    return is_plain and all(isinstance(n, int) and n > 0 for n in _shape(node.args[-1]))


def _linear(matmul: fx.Node, rows: fx.Node) -> fx.Node:
    weight = add_call(matmul, aten.permute.default, matmul.args[-1], [1, 0])
    return add_call(matmul, aten.linear.default, rows, weight, *matmul.args[:-2])


def _views_of(node: fx.Node) -> list[fx.Node]:
    """With the node itself."""
    return [node, *(x for user in node.users if _keeps_elements_in_order(user) for x in _views_of(user))]


def _keeps_elements_in_order(node: fx.Node) -> bool:
    """DTensor slices off its padding even where there is none."""
    if node.target is aten.slice.Tensor:
        return statically_known_true(math.prod(_shape(node)) == math.prod(_shape(node.args[0])))
    return node.target in (aten.view.default, aten.alias.default)


def _shape(node: Any) -> Any:
    return node.meta["val"].shape
